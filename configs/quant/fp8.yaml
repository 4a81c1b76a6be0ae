defaults: [_calibrated, _self_]
scheme: fp8
