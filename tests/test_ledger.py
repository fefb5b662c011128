from hypothesis import given
from hypothesis import strategies as st

from dprouter.routing.ledger import Backend, Demand
from dprouter.routing.pool import POLICIES, Pool

steps = st.lists(
    st.tuples(
        st.sampled_from(["arrive", "arrive", "progress", "end", "fail", "restart"]),
        st.integers(0, 10_000),
    ),
    max_size=60,
)


@given(st.sampled_from(sorted(POLICIES)), steps)
def test_the_ledger_returns_to_zero_after_any_mix_of_ends(policy, steps):
    pool = Pool(policy)
    pool.backends = [Backend(f"m-{number}", 0, None) for number in range(3)]
    leases, open_tokens = [], {}
    for now, (step, number) in enumerate(steps):
        lease = leases[number % len(leases)] if leases else None
        if step == "arrive":
            leases.append(pool.acquire(Demand(number, 7)))
            open_tokens[leases[-1]] = number + 7
        elif step == "restart":
            old = pool.backends.pop(number % 3)
            pool.backends.append(Backend(old.id, old.generation + 1, None))
        elif lease and step == "progress":
            lease.progress(now)
        elif lease:
            lease.release(answered=step == "end")
            open_tokens.pop(lease, None)
        for backend in pool.backends:
            owed = sum(tokens for held, tokens in open_tokens.items() if held.backend is backend)
            assert backend.outstanding_tokens == owed
    for lease in leases:
        lease.release(answered=False)
    assert not any(b.outstanding_tokens or b.leases for b in pool.backends)
