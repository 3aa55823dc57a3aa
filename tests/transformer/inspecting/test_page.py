"""The trace page in headless Chromium and Firefox."""

import shutil

import numpy as np
import pytest
from helpers import byte_model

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
            ("#mixed td", sites["head_out"][layer, token, head, None], 6e-3),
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
    np.testing.assert_allclose(numbers(page, "#cross td:nth-child(3)")[:, 0], weights[1, 0, 2, 3], atol=6e-4, rtol=0)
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
    assert "layer 0, head 2" in page.locator("#query").text_content()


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
