"""Changes the CUDA sources for one test, to plant a fault or to reach a path."""

from varattn.backends.cuda import compiler


def rewrite(monkeypatch, name, before, after):
    sources, name = compiler.sources(), name.encode()
    assert before.encode() in sources[name]
    changed = {**sources, name: sources[name].replace(before.encode(), after.encode())}
    monkeypatch.setattr(compiler, "sources", lambda: changed)
