from inference.families.magi import block


def test_slabs_change_nothing(monkeypatch, case, relative_error):
    case = case("distill_v2v_default_reach")
    pipe = case.pipeline()
    width, tokens = pipe.settings.model.shape.hidden_size, pipe.settings.chunk_tokens
    monkeypatch.setattr(block, "SLAB_VALUES", width * (tokens // 4 + 1))
    assert len(block.slabs(tokens, width)) == 4
    assert relative_error(case.run(pipe).latents, case.tensors["latents"]) <= case.info["tolerance"]
