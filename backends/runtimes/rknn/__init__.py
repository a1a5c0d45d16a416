"""RKNN models, on Rockchip's NPUs."""
