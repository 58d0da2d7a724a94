"""The stored form of the settings."""

import pytest

from tecajax.evaluation.settings import OPTIONAL_FIELDS, CttaSettings, PttaSettings


@pytest.mark.parametrize("settings_class", [CttaSettings, PttaSettings])
def test_optional_fields_are_recorded_only_when_set(settings_class):
    default_record = settings_class().to_record()
    assert not default_record.keys() & set(OPTIONAL_FIELDS)
    values = {"domains": "a,b", "mask_classes": True}
    assert settings_class(**values).to_record() == default_record | values
