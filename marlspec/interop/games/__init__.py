"""Games in another library's interface, played one after another as one batched `Env`."""
