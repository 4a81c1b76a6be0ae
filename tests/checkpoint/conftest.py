from tests.checkpoint.nano_hub import hub, release  # noqa: F401
