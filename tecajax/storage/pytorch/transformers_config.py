"""Reads the network's settings in transformers' `config.json`."""

from typing import Any

from tecajax.networks.publisher_config import ConfigSchema, ConfigSection

# Keys of transformers' base config: provenance, output format, training and text generation.
BASE_CONFIG_KEYS = """
    _attn_implementation _attn_implementation_autoset _commit_hash _name_or_path _num_labels
    attn_implementation bad_words_ids begin_suppress_tokens bos_token_id chunk_size_feed_forward
    decoder_start_token_id diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size eos_token_id exponential_decay_length_penalty finetuning_task
    forced_bos_token_id forced_eos_token_id gradient_checkpointing initializer_range
    is_encoder_decoder length_penalty max_length min_length name_or_path no_repeat_ngram_size
    num_beam_groups num_beams num_labels num_return_sequences output_attentions
    output_hidden_states output_scores pad_token_id remove_invalid_values repetition_penalty
    return_dict return_dict_in_generate sep_token_id suppress_tokens task_specific_params
    tf_legacy_loss tie_encoder_decoder tie_word_embeddings top_k top_p torch_dtype torchscript
    transformers_version typical_p use_bfloat16 use_cache
"""
_SUPPORTED_BASE_VALUES: dict[str, list[Any]] = {
    "add_cross_attention": [False],
    "is_decoder": [False],
    "num_channels": [3],
    "pruned_heads": [{}],
    "temperature": [1],
}


def read_transformers_network(config: ConfigSection, schema: ConfigSchema) -> dict[str, Any]:
    """Validates the architecture, and returns the module's settings."""
    rules = schema.transformers
    config.require_values({"model_type": [schema.model_type], **rules.supported_values})
    config.require_values(_SUPPORTED_BASE_VALUES)
    config.ignore_keys(rules.ignored_keys.split())
    return rules.read_settings(config, "")
