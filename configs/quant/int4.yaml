defaults: [_calibrated, _self_]
scheme: int4
group_size: 64 # inputs that share a scale and a zero point
