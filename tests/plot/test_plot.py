"""Figures and notebook displays show what was recorded, and token text stays text."""

import sys
from html.parser import HTMLParser

import mlx.core as mx
import numpy as np
import pytest
from small_model import small_model, small_model_41, some_tokens

from dsv4_mlx import Error, explore, plot, record

LENGTH = 140
HOSTILE = ['<img src="x">', "$\\frac{", "北", "\u202e\x1b", "&amp;", '"', "</code>", "$x$"]


class Spelling:
    def __init__(self, words=None):
        self.words = words

    def decode(self, ids):
        return "".join(self.words[n % len(self.words)] if self.words else f" w{n}" for n in ids)


@pytest.fixture(scope="module", params=[small_model, small_model_41], ids=["v4", "v41"])
def seen(request):
    model = request.param(n_routed_experts=4)
    cache = model.make_cache()
    with record(model, "*") as trace:
        logits = model(mx.array([some_tokens(LENGTH)]), cache)
    return model, trace, logits, cache


def sweep_of(model):
    return explore.patching_sweep(model, range(8), [*range(7), 9], lambda x: x[0, -1, 0])


FIGURES = {
    "picks": lambda model, trace, words: plot.picks(trace, words),
    "attention": lambda model, trace, words: plot.attention(trace),
    "attention_shares": lambda model, trace, words: plot.attention_shares(trace),
    "pooling": lambda model, trace, words: plot.pooling(trace, words),
    "expert_load": lambda model, trace, words: plot.expert_load(trace),
    "stream_mixing": lambda model, trace, words: plot.stream_mixing(trace),
    "logit_lens": lambda model, trace, words: plot.logit_lens(trace, model, words),
    "patching": lambda model, trace, words: plot.patching(sweep_of(model), words),
    "cache_size": lambda model, trace, words: plot.cache_size(model),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", plot.__all__)
def test_every_figure_draws_with_a_title_and_labels(seen, name):
    figure = FIGURES[name](*seen[:2], Spelling(HOSTILE))
    assert figure._repr_png_().startswith(b"\x89PNG") and figure.get_suptitle()
    assert any(ax.get_xlabel() for ax in figure.axes) and figure.axes[0].get_ylabel()


def test_the_marked_rows_are_the_picks(seen):
    model, trace, *_ = seen
    ratio = model.config.plan(0).ratio
    marks = plot.picks(trace, Spelling(), layer=0, token=130).axes[0].collections[0].get_offsets()
    assert (marks[:, 0] // ratio).tolist() == trace["layers.0.attn.selected"][0, 130].tolist()


def test_the_top_of_the_logit_lens_is_the_model_s_own_guess(seen):
    model, trace, logits, _ = seen
    cells = plot.logit_lens(trace, model, Spelling()).axes[0].texts[-10:]
    assert [cell.get_text() for cell in cells] == [
        f" w{n}" for n in logits[0, -10:].argmax(-1).tolist()
    ]


def test_the_heat_map_shows_what_each_patch_recovered(seen):
    sweep = sweep_of(seen[0])
    ax = plot.patching(sweep, Spelling()).axes[0]
    np.testing.assert_array_equal(ax.images[0].get_array(), sweep.recovered)
    assert ax.get_xticklabels()[-1].get_text() == " w9 7"


def test_mistakes_say_what_to_record(seen):
    model, trace, *_ = seen
    with record(model, "layers.0.streams") as narrow:
        model(mx.array([[1, 2]]))
    with pytest.raises(Error, match=r'record\(model, "layers.\*.ffn.experts"\)'):
        plot.expert_load(narrow)
    with pytest.raises(Error, match="Choose from"):
        plot.picks(trace, Spelling(), layer=9)
    with pytest.raises(Error, match=f"Choose from 0 to {LENGTH - 1}"):
        plot.picks(trace, Spelling(), token=LENGTH)


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "dsv4_mlx.plot.figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(Error, match=r"dsv4-mlx\[plot\]"):
        plot.cache_size()


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_token_text_in_a_display_stays_text(seen):
    page, tame = (Page(seen[1].show(Spelling(words))) for words in (HOSTILE, None))
    assert page.tags == tame.tags and "\u202e" not in page.text
    assert all(word in page.text for word in HOSTILE if word.isprintable())


def test_the_displays_give_the_plan_and_the_cache(seen):
    model, trace, _, cache = seen
    ratio = model.config.plan(0).ratio
    assert f"16 picked rows of {ratio} tokens" in Page(model).text
    assert f"{LENGTH} tokens" in Page(cache).text and f"0 of {ratio} tokens" in Page(cache).text
    assert "layers.N.attn.selected" in Page(trace).text


def test_v41_records_engram_gates_and_shared_picks():
    model, tokens = small_model_41(), mx.array([some_tokens(LENGTH)])
    with record(model, "*.engram.gates", "*.attn.selected", "*.attn.shares") as trace:
        logits = model(tokens)
    assert np.allclose(logits, model(tokens), atol=1e-5)
    gates = np.array(trace["layers.1.engram.gates"])
    assert gates.shape == (1, LENGTH, 4) and 0 < gates.min() < gates.max() < 1
    assert mx.array_equal(trace["layers.3.attn.selected"], trace["layers.2.attn.selected"])
    assert np.allclose(trace["layers.4.attn.shares"].sum(axis=-1), 1, atol=1e-5)
