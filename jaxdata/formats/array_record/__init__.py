"""ArrayRecord files, on Google's reader."""

from jaxdata.formats.array_record.source import ArrayRecords, array_record

__all__ = ["ArrayRecords", "array_record"]
