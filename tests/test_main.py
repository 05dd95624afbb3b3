import jax
from support.compiling import unoptimised  # noqa: F401

import shardwise as sw
from shardwise import __main__ as command


def report(capsys):
    status = command.main()
    lines = capsys.readouterr().out.splitlines()
    return status, {line[:11].strip(): line[11:] for line in lines}


def test_report_names_versions_devices_and_the_cache(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path))
    status, facts = report(capsys)

    assert status == 0
    assert (facts["shardwise"], facts["jax"]) == (sw.__version__, jax.__version__)
    assert facts["devices"] == "8 x cpu"
    assert facts["cache"] == str(tmp_path)
    assert facts["ensemble"] == "ok: agrees with vmap, on lanes"


def test_report_says_why_the_cache_is_off(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path))
    tmp_path.chmod(0o777)
    status, facts = report(capsys)

    assert (status, facts["cache"]) == (0, f"off: another user can write to {tmp_path}")


def test_a_wrong_result_fails_the_self_check(capsys, monkeypatch):
    def reversed_ensemble(member):
        return lambda keys: jax.jit(jax.vmap(member))(keys[::-1])

    monkeypatch.setattr(sw, "ensemble", reversed_ensemble)
    status, facts = report(capsys)

    assert status == 1
    assert facts["ensemble"] == "FAILED"
    assert facts["shard_map"].startswith("ok")
