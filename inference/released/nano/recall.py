from inference.worlds.nano.recall import RECALL_OVERRIDES, RecallClip
