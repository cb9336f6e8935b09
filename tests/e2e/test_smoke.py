from harness.program import Server


def test_serves(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        assert len(server.complete("The quick", max_tokens=5, ignore_eos=True)["token_ids"]) == 5
