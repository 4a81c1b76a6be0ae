from inference.families.magi.tiling import TiledVAE
