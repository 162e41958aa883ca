from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from backdrift.modalities.text.evaluator import count_hashed_ngrams, iterate_ngrams


@given(
    st.lists(st.text("ab \0é🙂", max_size=12), min_size=1, max_size=4),
    st.sampled_from([(1, 2, 3), (5,)]),
)
def test_hashed_counts_preserve_inner_products(texts, sizes):
    counts = [Counter(gram for n in sizes for gram in iterate_ngrams(text, n)) for text in texts]
    products = [[sum(a[gram] * b[gram] for gram in a) for b in counts] for a in counts]
    hashed = count_hashed_ngrams(texts, sizes)
    assert (hashed @ hashed.T).toarray().tolist() == products
