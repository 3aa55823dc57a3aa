"""The trace page in headless Chromium and Firefox."""

import dataclasses
import io
import shutil

import numpy as np
import pytest
from helpers import byte_model
from traced_models import MODELS, by_formula, traced

import transformer as tj

pytestmark = pytest.mark.browser
HOSTILE = "</script><img src=x onerror=a()>\"' 😀 שלום \x1b[31m cat"


@pytest.fixture(params=["chromium", "firefox"])
def page(request):
    from playwright.sync_api import sync_playwright

    names = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox-esr", "firefox")}
    program = next(filter(None, map(shutil.which, names[request.param])), None)
    if program is None:
        pytest.skip(f"{request.param} is not on the PATH")
    with sync_playwright() as playwright:
        if request.param == "firefox":  # this channel drives a stock Firefox
            # The driver does not notice a page that comes back from Firefox's memory, so Back must load it again.
            prefs = {"network.dns.disabled": True, "browser.sessionhistory.max_total_viewers": 0}
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=program, firefox_user_prefs=prefs
            )
        else:
            browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        media = dict.fromkeys(("color_scheme", "reduced_motion", "forced_colors", "contrast"), "null")  # as they are
        page, problems = browser.new_page(**media), []
        page.set_default_timeout(20_000)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:", "about:")) or problems.append(request.url),
        )
        yield page
        browser.close()
    assert not problems


def numbers(page, selector):
    return np.array(
        [[float(word) for word in text.split() if word != "…"] for text in page.locator(selector).all_text_contents()]
    )


def test_the_controls_show_the_models_numbers(page, tmp_path):
    model = byte_model(num_kv_heads=2)
    model.trace("a cat sat", compare="the cat").save_html(tmp_path / "page.html")
    out = tj.forward(
        model.params,
        [list(b"a cat sat")],
        model.config,
        capture=["k", "attn_scores", "attn_weights", "head_out", "mlp_out"],
    )
    sites = {site: np.asarray(x)[:, 0] for site, x in out.activations.items()}
    page.goto((tmp_path / "page.html").as_uri())

    def shows(layer, head, token):
        scores = sites["attn_scores"][layer, head, token, : token + 1, None]
        for selector, expected, tolerance in [
            ("#keys td:nth-child(2)", sites["k"][layer, : token + 1, head // 2, :3], 6e-3),
            ("#keys td:nth-child(3)", 2 * scores, 6e-3),
            ("#keys td:nth-child(4)", scores, 6e-4),
            ("#keys td:nth-child(5)", sites["attn_weights"][layer, head, token, : token + 1, None], 6e-4),
            ("#self-outputs td", sites["head_out"][layer, token, head, None], 6e-3),
            ("#layers td:nth-child(3)", np.linalg.norm(sites["mlp_out"][:, token], axis=1)[:, None], 6e-3),
        ]:
            np.testing.assert_allclose(numbers(page, selector), expected, atol=tolerance, rtol=0)

    shows(0, 0, 8)
    page.select_option("#layer", "1")
    page.select_option("#head", "3")
    page.locator("#tokens button").nth(4).hover()
    shows(1, 3, 4)
    page.locator("#tokens button").nth(1).click()
    page.keyboard.press("ArrowRight")
    shows(1, 3, 2)
    page.get_by_title("Layer 0, head 2").click()
    page.keyboard.press("ArrowDown")
    assert (page.input_value("#layer"), page.input_value("#head")) == ("1", "2")
    best = np.exp(out.logits[0]).max(1) / np.exp(out.logits[0]).sum(1)
    titles = [cell.get_attribute("title") for cell in page.locator("#lens tr:last-child td").all()]
    np.testing.assert_allclose([float(title[:-1]) / 100 for title in titles], best, atol=7e-4)


def test_each_layer_shows_the_keys_that_it_sees(page):
    trace = byte_model(window=(3, None)).trace("a cat sat")
    page.set_content(trace.html())
    for layer, first in ((0, 6), (1, 0)):
        page.select_option("#layer", str(layer))
        assert page.locator("#tokens button.hidden").count() == first
        for column, site, tolerance in ((3, "raw_scores", 6e-3), (5, "attn_weights", 6e-4)):
            expected = trace.activations[site][layer, 0, 8, first:, None]
            np.testing.assert_allclose(numbers(page, f"#keys td:nth-child({column})"), expected, atol=tolerance, rtol=0)


def test_text_stays_text_on_the_page_and_in_a_notebook(page):
    trace = byte_model().trace(HOSTILE, compare="<b>cat</b>")
    for markup, frame in ((trace.html(), page), (trace._repr_html_(), page.frame_locator("iframe"))):
        page.set_content(markup)
        assert frame.locator("#text").text_content() == HOSTILE.replace("\x1b", "\\x1b")
        frame.locator("#keys td").first.wait_for()
        assert frame.locator("#tokens button").count() == len(HOSTILE.encode()) and frame.locator("img, b").count() == 0
        page.goto("about:blank")


@pytest.mark.parity
def test_a_gpt2_page_of_64_tokens_is_under_5_mb():
    trace = tj.load("openai-community/gpt2").trace(" river bank" * 32)
    assert len(trace.ids) == 64 and len(trace.html().encode()) < 5_000_000


def test_cross_attention_is_shown_with_the_source_as_text(page):
    model = byte_model(encoder_layers=3, start_token=256)
    trace = model.trace("<b>a cat</b>", target="chat", compare="the cat")
    inputs = dict(source=[list(b"<b>a cat</b>")], capture="cross_attn_weights")
    weights = tj.forward(model.params, [[256, *b"chat"]], model.config, **inputs).activations["cross_attn_weights"]
    page.set_content(trace.html(layer=1, head=2))
    page.locator("#tokens button").nth(3).hover()
    np.testing.assert_allclose(numbers(page, "#cross td:nth-child(5)")[:, 0], weights[1, 0, 2, 3], atol=6e-4, rtol=0)
    assert page.locator("#source").text_content() == "<b>a cat</b>" and page.locator("b").count() == 0
    assert page.locator("#similarity th").count() == page.locator("#similarity td").count() == 5


def travel(page, target):
    """As a hand moves: over all that lies between."""
    box = target.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=25)
    page.mouse.down()
    page.mouse.up()


def chosen(page):
    return [button.get_attribute("title") for button in page.locator("button[aria-pressed=true]").all()]


def test_a_held_token_outlasts_the_pointer_the_tab_key_and_back(page, tmp_path):
    byte_model().trace("the river bank flooded").save_html(tmp_path / "page.html")
    (tmp_path / "other.html").write_text("<!doctype html><meta charset=utf-8><link rel=icon href=data:,>")
    page.goto((tmp_path / "page.html").as_uri())
    tokens = page.locator("#tokens button")
    travel(page, tokens.nth(2))
    page.mouse.move(1200, tokens.nth(2).bounding_box()["y"] + 5, steps=40)
    travel(page, page.get_by_title("Layer 1, head 2"))
    assert chosen(page) == ["Token 2, id 101", "Layer 1, head 2"]

    page.focus("#head")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Shift+Tab")
    assert page.evaluate("document.activeElement.id") == "head"
    for _ in range(2):
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('main') !== null")

    page.select_option("#layer", "0")
    page.goto((tmp_path / "other.html").as_uri())
    page.evaluate("history.back()")
    tokens.first.wait_for()
    assert chosen(page) == ["Token 3, id 32", "Layer 0, head 2"]
    assert (page.input_value("#layer"), page.input_value("#head")) == ("0", "2")
    assert "layer 0, head 2" in page.locator("#self-about").text_content()


def test_each_step_is_named_and_adds_up(page):
    model = byte_model(causal=False, embed_norm=True, num_token_types=2, embed_scale=2.0)
    page.set_content(model.trace("a cat").html())
    row, scaled, position, kind, total, _ = numbers(page, "#embedding td")
    np.testing.assert_allclose([2 * row, scaled + position + kind], [scaled, total], atol=0.021)
    text = page.locator("main").text_content().lower()
    assert all(word in text for word in ("embedding", "score", "mask", "total1.000"))
    logits = tj.forward(model.params, [list(b"a cat")], model.config).logits[0, -1]
    assert f"{np.exp(logits).max() / np.exp(logits).sum():.1%}" in page.locator("#prediction strong").text_content()


IS_IN_VIEW = """element => {
    element.closest(".scroll").scrollIntoView({block: "center"});
    const box = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""


@pytest.mark.parametrize("width", [390, 1280])
def test_the_weights_and_the_lens_follow_a_token_of_a_long_text(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.set_content(byte_model().trace("the river bank " * 4).html(token=0))
    page.locator("#tokens button").first.click()
    page.keyboard.press("End")
    for selector in ("#keys .current", "#keys tr:has(.current) .bar", "#lens tbody tr:last-child .current"):
        assert page.locator(selector).evaluate(IS_IN_VIEW), selector
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    controls = page.locator("nav").bounding_box()["height"]
    assert controls < 0.2 * 800
    page.get_by_label("Logit lens", exact=True).focus()
    for _ in range(2):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate("document.activeElement.getBoundingClientRect().top") >= controls - 1


def column(page, table, title):
    place = page.locator(f"#{table} thead th").all_text_contents().index(title) + 1
    return numbers(page, f"#{table} tbody td:nth-child({place})")


def rows(page, table):
    titles, cells = (page.locator(f"#{table} {tag}").all_text_contents() for tag in ("th", "td"))
    return {title: np.array(cell.rstrip("…").split(), float) for title, cell in zip(titles, cells, strict=True)}


def near(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def check_attention(page, name, table, sites, seen, head, token):
    """`sites` are one layer's, which test_formulas.py compares with `forward`."""
    group = head * sites["k"].shape[1] // sites["q"].shape[1]
    products, scores, weights = (column(page, table, title)[:, 0] for title in ("query · key", "score", "weight"))
    near(products, sites["k"][seen, group] @ sites["q"][token, head], 6e-3)
    near([scores, weights], [sites[site][head, token, seen] for site in ("attn_scores", "attn_weights")], 6e-4)
    near([column(page, table, "key"), column(page, table, "value")], [sites[x][seen, group, :3] for x in "kv"], 6e-3)
    formula = page.locator(f"#{name}-about code").first.text_content()
    near(by_formula(formula, products, column(page, table, "bias")[:, 0] if "bias" in formula else 0), scores, 7e-3)

    *sink, total = (row.split() for row in page.locator(f"#{table} tfoot tr").all_inner_texts())
    powers = np.exp([*scores, *(float(row[1]) for row in sink)])
    near([*weights, *(float(row[2]) for row in sink)], powers / powers.sum(), 1e-3)
    assert total == ["total", "1.000"] and bool(sink) == ("sinks" in sites)
    near(rows(page, f"{name}-outputs")["Σ weight × value"], sites["head_out"][token, head, :6], 6e-3)


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_layer_shows_its_own_formula_and_numbers(page, name):
    _, trace = traced(name)
    page.set_content(trace.html(head=1, token=7))
    for layer in range(trace.config.num_layers):
        page.select_option("#layer", str(layer))
        sites = {site: x[layer] for site, x in trace.activations.items() if site != "embed" and x[layer] is not None}
        heads = page.locator(f'#grid button[title^="Layer {layer},"]').count()
        if "attn_weights" in sites:
            check_attention(page, "self", "keys", sites, trace.visible_by_layer[layer, 7], 1, 7)
            assert heads == page.locator("#head option").count() == len(sites["attn_weights"])
        else:
            assert "no attention weights" in page.locator("#self-about").text_content() and not heads
            assert "weight" not in "".join(page.locator("#keys, #self-summary").all_text_contents())
            assert page.locator('#tokens button:not([style*="--share: 0;"]), #tokens .hidden, b').count() == 0
        if "delta_out" in sites:
            near(column(page, "keys", "decay")[:, 0], np.exp(sites["delta_log_decay"][:8, 1]), 6e-4)
            near(column(page, "keys", "beta")[:, 0], sites["delta_beta"][:8, 1], 6e-4)
            near(rows(page, "self-outputs")["query · state"], sites["delta_out"][7, 1, :6], 6e-3)
        if "attn_gate" in sites:
            mixed, gate, gated = rows(page, "self-outputs").values()
            near([gate, gated], [sites["attn_gate"][7, 1, :6], mixed * gate], 0.02)
        if trace.source is not None:
            crossing = {site.removeprefix("cross_"): x for site, x in sites.items() if site.startswith("cross_")}
            check_attention(page, "cross", "cross", crossing, slice(None), 1, 7)
        if "router" in sites:
            near(column(page, "experts", "weight")[:2, 0], sites["expert_gates"][7], 6e-4)
        assert page.locator("#experts td").count() > 0 or "router" not in sites

        stream = rows(page, "stream")
        scalar, (*terms, result) = stream.pop("× layer scalar", 1), stream.values()
        near(result, sites["resid"][7, :6], 6e-3)
        near(sum(terms) * scalar, result, 0.04)


def with_weights(trace, site, key):
    """Every query of every head gives all its weight to one key."""
    weights = np.zeros_like(trace.activations[site])
    weights[..., key] = 1
    return dataclasses.replace(trace, activations=trace.activations | {site: weights})


def test_cross_attention_has_its_largest_weight_in_view_a_summary_and_all_heads(page):
    trace = byte_model(encoder_layers=1, start_token=256).trace("x" * 50 + "Q" + "x" * 9, target="chat")
    page.set_content(dataclasses.replace(with_weights(trace, "cross_attn_weights", 50), is_cut=True).html())
    assert page.locator("#cross tbody tr").nth(50).locator(".bar").evaluate(IS_IN_VIEW)
    assert "Largest weights: Q 1.00" in page.locator("#cross-summary").text_content()
    assert "cut at 4 tokens" in page.locator("#cut").text_content()
    assert page.locator("#cross-grid canvas").count() == 8
    page.get_by_title("Cross-attention in layer 1, head 3").click()
    assert "layer 1, head 3" in page.locator("#cross-about").text_content()


@pytest.mark.parametrize("width", [390, 1280])
def test_all_heads_of_a_long_text_keep_their_first_column(page, width):
    from PIL import Image

    trace = byte_model(max_len=256, num_layers=1, num_heads=16, head_dim=2).trace("x" * 250)
    page.set_viewport_size({"width": width, "height": 800})
    page.set_content(with_weights(trace, "attn_weights", 0).html())
    for canvas in (page.locator("#grid canvas").first, page.locator("#grid canvas").last):
        canvas.scroll_into_view_if_needed()
        pixels = np.array(Image.open(io.BytesIO(canvas.screenshot())).convert("RGB"), int)
        is_blue = (pixels[..., 2] - pixels[..., 0] > 150)[4:-4]
        assert is_blue[:, :4].any(1).all() and not is_blue[:, 6:].any()


CUT_OFF = """cells => cells.filter((cell) => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    const [text, box] = [range, cell.closest("section")].map((each) => each.getBoundingClientRect());
    return cell.textContent.trim() && (!text.width || text.left < box.left || text.right > box.right);
}).map((cell) => cell.textContent)"""


@pytest.mark.parametrize("name", ["t5", "hybrid", "sinks", "gemma4"])
def test_a_phone_shows_every_number_of_the_steps(page, name):
    page.set_viewport_size({"width": 360, "height": 740})
    page.set_content(traced(name)[1].html())
    for layer in "01":
        page.select_option("#layer", layer)
        assert page.locator(":is(#steps, #layers) :is(th, td, code)").evaluate_all(CUT_OFF) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_given_token_holds_and_the_page_follows_its_address(page, tmp_path):
    traced("capped")[1].save_html(tmp_path / "page.html", token=2)
    page.goto((tmp_path / "page.html").as_uri())
    tokens = page.locator("#tokens button")
    tokens.nth(5).hover()
    assert chosen(page) == ["Token 2, id 99", "Layer 0, head 0"]
    page.keyboard.press("Escape")
    tokens.nth(6).hover()
    assert chosen(page)[0] == "Token 6, id 115"

    # Layer 1 has two heads.
    for typed, settled in (
        ("layer=2&head=3&token=4", "layer=2&head=3&token=4"),
        ("layer=1&token=99", "layer=1&head=1&token=4"),
    ):
        page.evaluate("hash => { location.hash = hash; }", typed)
        page.locator(f'#grid button[aria-pressed=true][title^="Layer {settled[6]},"]').wait_for()
        tokens.nth(0).hover()
        tokens.nth(1).hover()
        assert page.evaluate("location.hash") == f"#{settled}"
        assert chosen(page) == ["Token 4, id 116", f"Layer {settled[6]}, head {settled[13]}"]


# Each text's colour, and those of what lies behind it, from the front. A bar counts as if it filled its cell.
COLOURS = """all => all.filter((each) => [...each.childNodes].some((node) => node.data?.trim())).map((each) => {
    const colours = [getComputedStyle(each).color];
    for (; each; each = each.parentElement) {
        const style = getComputedStyle(each);
        colours.push(...(style.backgroundImage.match(/rgba?\\(.*?\\)/) ?? []), style.backgroundColor);
    }
    return colours.map((colour) => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4));
})"""


def contrast(text, *behind):
    ground = np.full(3, 255.0)
    for *colour, alpha in reversed(behind):
        ground = alpha * np.array(colour) + (1 - alpha) * ground
    channels = np.array([text[:3], ground]) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    lights = linear @ [0.2126, 0.7152, 0.0722]
    return (lights.max() + 0.05) / (lights.min() + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks(page, scheme):
    trace = with_weights(traced("sinks")[1], "attn_weights", 7)
    certain = [[[("a", 1.0)]] * len(trace.ids)] * 2
    trace = dataclasses.replace(trace, predictions=certain, compared="a", similarity={"a": [1, 1, 1]}, is_cut=True)
    page.set_content(
        trace.html(token=7).replace("(prefers-color-scheme: dark)", "all" if scheme == "dark" else "not all")
    )
    colours = page.locator("body *:not(script, option)").evaluate_all(COLOURS)
    assert len(colours) > 100 and min(contrast(*each) for each in colours) >= 4.5
