from ppo_lightning.tools.search.workers import workers


def test_a_new_worker_passes_on_only_lightnings_warnings(capfd):
    def chat():
        import logging

        import lightning  # noqa: F401

        logging.getLogger("lightning.pytorch").info("small talk")
        logging.getLogger("lightning.pytorch").warning("a worry")

    with workers(1) as pool:
        pool.submit("key", "A chat", chat)
        assert list(pool.outcomes()) == [("key", None)]
    printed = capfd.readouterr().err
    assert "a worry" in printed and "small talk" not in printed
