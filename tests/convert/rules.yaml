# A table for the engine's tests, so that they do not change with the built-in ones. `old` and `new` are in libraries.py.
version: 1
sources: [old.net]
modules: {new: new, new.calls: calls}
aliases: {old.net.inner: old.net}
rules:
  old.net.rank: new.rank
  old.net.size: new.world
  old.net.Info: {to: new.Info, members: [kind]}
  old.net.wrapped: new.wrapped
  old.net.call:
    to: new.calls.call
    args: to, func, args=None, options=None, wait=True, mode='slow', limit=5, device=None
    to_args: to, fn, limit=9, args=None, *, later=False, mode='safe'
    rename: {func: fn, wait: later}
    wrap: {wait: "not {}"}
    values: {wait: {true: false, false: true}, mode: {slow: safe, fast: quick}}
    defaults: {limit: 5}
    drop: [options]
    refuse: {device: it has one device}
  old.net.kept: {keep: It works as it is.}
  old.net.gone: {unsupported: Nothing does this.}
