"""Matrix products, and linear algebra over a batch of matrices."""

from oarlock.rules.call import Call
from oarlock.rules.factors import Factors, broadcast
from oarlock.rules.notation import Notation
from oarlock.rules.table import Rule, rule, rule_for


def _product(text: str) -> Notation:
    return Notation(text, summed="k", empty_ok=True)


# By whether each side is a vector.
_MATMUL = {
    (False, False): _product("... m k, ... k n -> ... m n"),
    (False, True): _product("... m k, k -> ... m"),
    (True, False): _product("k, ... k n -> ... n"),
    (True, True): _product("k, k ->"),
}


@rule_for("matmul linalg_matmul mm bmm mv dot vdot")
def matmul(call: Call) -> Factors | None:
    left, right = call.tensors
    return _MATMUL[left.ndim == 1, right.ndim == 1](call)


def _plus_term(product: Notation, term: int) -> Rule:
    """A product with one more operand, which is broadcast to it and added."""

    def factors(call: Call) -> Factors | None:
        others = [t for i, t in enumerate(call.tensors) if i != term]
        found = product(Call(call.name, (), tuple(others), {}, others, call.outputs))
        if found is not None and len(others) < len(call.tensors):
            found.added = added = call.tensors[term]
            found.inputs = {**found.inputs, added: broadcast(added.shape, call.out.shape, found.outputs[0])}
        return found

    return factors


rule_for("linear")(_plus_term(_product("... k, n k -> ... n"), term=2))
rule_for("addmm baddbmm")(_plus_term(_MATMUL[False, False], term=0))
rule_for("addmv")(_plus_term(Notation("m k, k -> m", summed="k"), term=0))
rule_for("addbmm")(_plus_term(Notation("b m k, b k n -> m n", summed="b k"), term=0))
rule_for("addr")(_plus_term(Notation("m, n -> m n"), term=0))
rule_for("bilinear")(_plus_term(Notation("... i, ... j, n i j -> ... n", summed="i j"), term=3))
rule("outer ger", "m, n -> m n")


@rule_for("inner tensordot")
def tensordot(call: Call) -> Factors | None:
    left, right = call.tensors
    if left.ndim == 0 or right.ndim == 0:
        return None
    pairs = zip(call.get("dims_self", [-1]), call.get("dims_other", [-1]), strict=True)
    shared = {b % right.ndim: a % left.ndim for a, b in pairs}
    labels = [shared.get(dim, left.ndim + dim) for dim in range(right.ndim)]
    result = [label for label in (*range(left.ndim), *labels) if label not in shared.values()]
    return Factors({left: range(left.ndim), right: labels}, [result], summed=set(shared.values()))


@rule_for("einsum")
def einsum(call: Call) -> Factors | None:
    sources, arrow, result = call["equation"].replace(" ", "").partition("->")
    terms = [term.replace("...", ".") for term in sources.split(",")]
    if not arrow:
        result = "." + "".join(sorted(c for c in set(sources) if c.isalpha() and sources.count(c) == 1))

    def labels(term: str, ndim: int) -> list:
        return [label for c in term for label in (range(len(term) - 1 - ndim, 0) if c == "." else [c])]

    inputs = {t: labels(term, t.ndim) for t, term in zip(call.operands, terms, strict=True)}
    stretched = {label for t in inputs for label, size in zip(inputs[t], t.shape, strict=True) if size != 1}
    for t, names in inputs.items():
        inputs[t] = [None if size == 1 and n in stretched else n for n, size in zip(names, t.shape, strict=True)]
    kept = labels(result.replace("...", "."), call.out.ndim)
    return Factors(inputs, [kept], summed={label for names in inputs.values() for label in names} - set(kept))


rule(
    """cholesky cholesky_inverse det geqrf inverse logdet matrix_exp matrix_power pinverse qr slogdet svd
    linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh
    linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_lu linalg_lu_factor linalg_lu_factor_ex
    linalg_matrix_exp linalg_matrix_power linalg_qr linalg_slogdet linalg_svd linalg_svdvals _lu_with_info""",
    "... _ _ -> ... *",
)
rule("linalg_matrix_rank linalg_pinv", "... _ _, ..., ... -> ... *")
rule("linalg_householder_product orgqr lu_unpack", "... _ _, ... _ -> ... *")
rule("cholesky_solve triangular_solve linalg_solve_triangular", "... _ _, ... _ _ -> ... *")
rule("ormqr linalg_lu_solve linalg_ldl_solve", "... _ _, ... _, ... _ _ -> ... *")
rule("lu_solve", "... _ _, ... _ _, ... _ -> ... *")
rule("linalg_vander", "... _ -> ... *")
rule("cdist", "... _ _, ... _ _ -> ... *")

_SOLVE = Notation("... _ _, ... _ _ -> ... *")


@rule_for("linalg_solve linalg_solve_ex")
def solve(call: Call) -> Factors | None:
    matrix, right = call.tensors
    # The right side is read as vectors or as matrices by its shape, and a shard's shape could change the reading.
    return _SOLVE(call) if right.ndim == matrix.ndim else None
