"""Reads the text files that users write: lists of images and of class names."""

from pathlib import Path, PurePosixPath

from tecajax.errors import InputError


def read_text(path: Path) -> str:
    """Returns the content of a UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): check the path.") from error


def read_image_list(path: Path) -> list[str]:
    """Returns one image name per line, skipping blank lines and lines that start with #."""
    names = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip().strip('"')
        if not line or line.startswith("#"):
            continue
        name = PurePosixPath(line.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise InputError(
                f"{path}, line {line_number}: write {line!r} as a path below --data-dir, such as "
                "class/image.jpg."
            )
        names.append(str(name))
    if not names:
        raise InputError(f"{path} lists no images: write one name per line.")
    return names


def read_class_names(path: Path) -> tuple[str, ...]:
    """Returns one name per line that is not blank."""
    return tuple(line.strip() for line in read_text(path).splitlines() if line.strip())
