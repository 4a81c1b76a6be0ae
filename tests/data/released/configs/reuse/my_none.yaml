_target_: inference.reuse.policy.NoReuse
