"""One fit to rows that two processes hold between them."""

import sys

import jax
import numpy as np

import jaxdiscrim as jd


def join_processes(address: str, process: int) -> jax.NamedSharding:
    # Without a bind address the coordinator would listen on every interface.
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    return jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))


if __name__ == "__main__":
    process = int(sys.argv[2])
    sharding = join_processes(sys.argv[1], process)
    own_rows = np.random.default_rng(process).normal(6 * process, 1, (5000, 2)).astype(np.float32)
    x = jax.make_array_from_process_local_data(sharding, own_rows)
    print(jd.TrimmedKMeans(2).fit(x))
