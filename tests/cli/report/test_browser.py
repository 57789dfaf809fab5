"""The page in a real browser, at a laptop's and a phone's width and on paper."""

import shutil

import pytest

from tests.cli.report import examples

pytestmark = pytest.mark.slow

VIEWS = {"laptop": (1280, "screen"), "phone": (360, "screen"), "paper": (680, "print")}
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
FIND_FAULTS = """() => {
  const faults = [], width = document.documentElement.clientWidth;
  document.querySelectorAll("details").forEach(one => { one.open = true });
  if (document.documentElement.scrollWidth > width) faults.push("the page is too wide");
  for (const table of document.querySelectorAll("table")) {
    const box = table.getBoundingClientRect(), room = table.parentNode.getBoundingClientRect();
    if (box.right > room.right + 1) faults.push("too wide: " + table.innerText.slice(0, 60));
  }
  for (const chart of document.querySelectorAll(".plot")) {
    const ticks = [...chart.querySelectorAll("text")], room = chart.getBoundingClientRect();
    ticks.forEach((tick, at) => {
      const a = tick.getBoundingClientRect(), b = ticks[at + 1]?.getBoundingClientRect();
      const meets = b && a.right > b.left && b.right > a.left
        && a.bottom > b.top && b.bottom > a.top;
      if (meets || a.left < room.left - 8 || a.right > room.right + 8)
        faults.push("no room for the tick " + tick.textContent);
    });
  }
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/[\\w.,%]+/g)) {
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      const tops = [...range.getClientRects()].map(box => box.top);
      if (Math.max(...tops) - Math.min(...tops) > 4) faults.push("broken: " + word[0]);
    }
  }
  if (document.querySelector("code .long")) faults.push("a param's name may be cut off");
  const foreign = document.querySelector("script, img, link, [onerror], [onmouseover]");
  return foreign ? [...faults, "markup: " + foreign.outerHTML] : faults;
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    path = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not path:
        pytest.skip("neither chromium nor google-chrome is on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


def faults_of(browser, html):
    """Return what is wrong with the page in any view. Nothing that it asks for is fetched."""
    faults, tab = [], browser.new_page()
    tab.route("**/*", lambda route: route.abort())
    tab.on("request", lambda request: faults.append(f"request: {request.url}"))
    tab.on("console", lambda message: faults.append(f"console: {message.text}"))
    # Where DejaVu is installed, it is the widest font that a reader is likely to get.
    tab.set_content(html.replace("Inter,", '"DejaVu Sans",', 1))
    for view, (width, media) in VIEWS.items():
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(media=media)
        faults += [f"{view}: {fault}" for fault in tab.evaluate(FIND_FAULTS)]
    tab.close()
    return faults


@pytest.mark.parametrize("example", examples.TASKS)
def test_long_and_hostile_names_fit_and_stay_text(browser, example):
    test = examples.comparison(example, 1200, names=examples.HOSTILE, scale=123_456)
    assert faults_of(browser, examples.page(test, examples.HOSTILE)) == []


@pytest.mark.parametrize(
    ("spoiler", "fault"),
    [
        ("<style>body{word-break:break-all}</style>", "phone: broken"),
        ("<style>table{min-width:500px}</style>", "phone: too wide"),
        ("<style>h1{width:500px}</style>", "phone: the page is too wide"),
        ("<style>text{font-size:50px!important}</style>", "phone: no room"),
        ('<img src="data:,x">', "console: "),  # The page's own policy refuses it.
    ],
)
def test_the_check_finds_faults(browser, spoiler, fault):
    html = examples.page(examples.comparison("amount", 300)).replace("</body>", spoiler)
    assert any(found.startswith(fault) for found in faults_of(browser, html))
