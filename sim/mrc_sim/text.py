"""Text files as editors and shells save them."""

import codecs


def encoding_of(start: bytes) -> str:
    """From a file's first four bytes: by its BOM, or by the zeros round an ASCII character."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"
