defaults: [_calibrated, _self_]
scheme: int8
