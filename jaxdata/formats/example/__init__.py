"""`tf.train.Example` and `SequenceExample`, for every format that holds records."""

from jaxdata.formats.example.source import FeaturesSetting, infer_features, parsed

__all__ = ["FeaturesSetting", "infer_features", "parsed"]
