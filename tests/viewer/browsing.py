"""Reading and working a page that is open in the browser."""

from lxml import etree


def step(tab, row):
    return tab.locator(f'.content [data-step="{row}"]').first


def click_step(tab, row):
    """With the mouse, as a lit step is covered by its copy."""
    step(tab, row).scroll_into_view_if_needed()
    box = step(tab, row).bounding_box()
    tab.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def rows(tab, selector, attribute="data-step"):
    found = tab.eval_on_selector_all(
        selector, f"all => all.map(e => e.getAttribute('{attribute}'))"
    )
    return sorted(map(int, found))


def heading(tab):
    return tab.text_content("#selection h2")


def count(tab, selector):
    return tab.locator(selector).count()


def saved_svg(tab):
    with tab.expect_download() as saved:
        tab.click("#save")
    return etree.parse(saved.value.path()).getroot()


def is_in_sight(locator):
    """Whether the element's middle is in the window, and nothing covers it."""
    return locator.evaluate(
        """element => {
          const { x, y, width, height } = element.getBoundingClientRect();
          return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def scroll_figure(tab, left, top):
    tab.eval_on_selector(
        "#figure",
        """(pane, [left, top]) => {
          pane.scrollTo(left, top);
          return new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
        }""",
        [left, top],
    )
