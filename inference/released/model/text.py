from inference.families.magi.text import T5Encoder
