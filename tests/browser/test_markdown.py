"""static/markdown.js, in the chat page and under the server's content security policy."""

import time

import pytest
from playwright.sync_api import expect

from tests.browser.harness import PATIENCE_MS
from tests.browser.scripted import ScriptedPage, tiny_site

SHOW = """async (text) => {
  const { loadMarkdown, markdownBlocks } = await import("./markdown.js");
  await loadMarkdown(await (await fetch("site.json")).json());
  document.querySelector("#shown")?.remove();
  const box = Object.assign(document.createElement("div"), { id: "shown", className: "markdown" });
  box.append(...markdownBlocks(text));
  const formulas = [...box.querySelectorAll("pyweb-math")].map((formula) => formula.textContent);
  const html = box.innerHTML;
  document.body.append(box);
  return { text: box.innerText.trim(), html, formulas };
}"""
LIBRARIES = ("highlight.min.js", "temml.mjs")
CODE = "```python\nreturn 1\n```\n\n"

TEXT = r"""
2*3*4 and a*b*c, (a+b)*(c+d)*(e+f), α*β*γ, 长*宽*高
长**2，宽**2，高**n，x**n:y**n
x**2 + y**2 = 2**3**4, 2**n**2, (a)**(b) + (c)**(d)
20~30 or 40~50, ~5 to 10~, 20~~30 or 40~~50
__init__ and __name__ == "__main__", __FILE__, self._a_, my_file_name.txt, _config_.yml
C:\tmp\_a\*.txt
C:\_a\_b_\*.*
C:\Program Files\_a\#1\[x]\
\\server\share\_x and ..\_build\*
^\d+\.\d+\$ or \.txt, \{a\}
*.txt,*.md and src/*/a/*.js and **/build/**
SELECT COUNT(*), SUM(*) and f(*args, **kwargs)
>5 items
>= 3
[1]: https://example.org/a
[note]: remember
It costs $5 and $10, or $5-$10, $5/$6, US$5 or US$6, $5 or 6$, $5 (or €4$), $ 5 + $ 6
价格$5，折扣后是3$。
cheap ($$) or dear ($$), $$ to $$$
$HOME/$USER, ${a}/${b}, $(CC) $(FLAGS), $a,$b
\(x^2 is not closed
""".strip().splitlines()

MARKUP = {
    "*a* _b_ **c** __d e__ ~~f~~": "<em>a</em> <em>b</em> <strong>c</strong> <strong>d e</strong> <del>f</del>",
    "***a***, (*b*), **c *d* e**.": "<em><strong>a</strong></em>, (<em>b</em>), <strong>c <em>d</em> e</strong>.",
    "**H**yper**T**ext": "<strong>H</strong>yper<strong>T</strong>ext",
    "这是**重点**内容": "这是<strong>重点</strong>内容",
    "**注意：**这是**“重点”**的**`a*b`。**": "<strong>注意：</strong>这是<strong>“重点”</strong>的<strong><code>a*b",
    "**Note:**this": "<strong>Note:</strong>this",
    "**2*3*4** or **.gitignore**": "<strong>2*3*4</strong> or <strong>.gitignore</strong>",
    r"**C:\tmp\_a** and *so*": r"<strong>C:\tmp\_a</strong> and <em>so</em>",
    r"\*a\* snake\_case \$5 \[1\]": "*a* snake_case $5 [1]",
    "**yes**/**no**": "<strong>yes</strong>/<strong>no</strong>",
    r"\[ a \] or \[ b \]": r"<pyweb-math>\[ a \]</pyweb-math> or <pyweb-math>",
    "> a": "<blockquote>",
    "a\n===": "<h1>a</h1>",
    "[docs][d]\n\n[d]: https://example.org/": '<a href="https://example.org/">docs</a>',
    "1. a\n1. b": '<li value="1">a</li><li value="2">b</li>',
    "1990. a\n2005. b": '<li value="1990">a</li><li value="2005">b</li>',
    "1. [x] a": '<li value="1">☑ a</li>',
    "|a|b|\n|-|-|\n|`x|y`|2|": "<td><code>x|y</code></td>\n<td>2</td>",
    "|a|b|\n|-|-|\n|1|2|3|": "<td>1</td>\n<td>2|3</td>",
    "```python app.py\nx\n```": "<code>app.py</code>",
    "```print(1)\nx\n```": "<code>print(1)</code>",
}

FORMULAS = [
    r"\(x^2\)",
    r"\[ a_1 * b_1 * c \]",
    "$x$",
    "$ x^2 $",
    "$2 + 2$",
    r"$\$5$",
    "$$a^*b^*$$",
    "$$\na\n=\nb\n- c\n$$",
    "\\[\n\\begin{matrix} 1 \\\\\n+ 2 \\end{matrix}\n\\]",
]


@pytest.fixture(scope="module")
def chat(browser, url):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        yield ScriptedPage(context.new_page(), url).ready()


def show(page, text):
    return page.evaluate(SHOW, text)


def wait_for(page, selector):
    expect(page.locator(selector).first).to_be_attached(timeout=PATIENCE_MS)


def test_no_digit_name_or_line_is_lost(chat):
    assert [show(chat.page, line)["text"] for line in TEXT] == TEXT
    cited = ["See [1], [1][2] and a[i][1].", "[1]: https://a.org/", '[2]: https://b.org/ "B"', "[1]: https://c.org/"]
    assert show(chat.page, "\n\n".join(cited))["text"] == "\n\n".join(cited)


def test_a_code_span_is_exact(chat):
    names = [*TEXT, "a  b.txt", "C:\\", "<b>&amp;.pdf", "$x$", r"\(x\)", "[a](https://example.org/)", "a|b"]
    for around in ("`{}`", r"- **From `{}`**, at $5 \d, `$`"):
        for name in names:
            show(chat.page, around.format(name))
            assert chat.page.locator("#shown code").first.inner_text() == name


def test_ordinary_markdown_still_renders(chat):
    for source, html in MARKUP.items():
        assert html in show(chat.page, source)["html"]


def test_every_kind_of_formula_is_found_and_typeset(chat):
    for formula in FORMULAS:
        for around in ("{}", "For $5 and $10:\n{}\nand so on."):
            assert show(chat.page, around.format(formula))["formulas"] == [formula]
            wait_for(chat.page, "#shown math")
    assert show(chat.page, "设$x$为 **the $n$th**\n\n- a\n  $$\n  b\n  $$")["formulas"] == ["$x$", "$n$", "$$\nb\n$$"]

    show(chat.page, r"\(\boxed{50% + 3}\)")
    expect(chat.page.locator("#shown math")).to_have_text("50%+3")
    assert chat.page.evaluate("[...shown.querySelectorAll('*')].some((e) => getComputedStyle(e).borderTopWidth > '1')")


def test_an_answer_is_typeset_as_it_streams_and_copied_as_its_source(chat):
    pieces = ["So \\(x^", "2\\) is:\n\n```python\nif a < b:", "\n    return 'c'", "\n```"]
    complaints = []
    chat.page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    chat.submit("Show me")
    chat.write(pieces[0])
    expect(chat.log).to_contain_text(pieces[0])
    chat.write(pieces[1])
    wait_for(chat.page, "#log .hljs-keyword")
    formula = chat.log.locator("msup").element_handle()
    chat.log.evaluate("""(log) => new MutationObserver(() => (window.flickered ||= !log.querySelector(".hljs-keyword")))
        .observe(log, { childList: true, subtree: true })""")
    chat.write(pieces[2])
    wait_for(chat.page, "#log .hljs-string")
    chat.write(pieces[3])
    chat.end()
    assert formula.evaluate("formula => formula.isConnected") and chat.page.evaluate("flickered") is False

    for label, source in [("Copy code", "if a < b:\n    return 'c'"), ("Copy", "".join(pieces))]:
        chat.button(label).last.click()
        expect(chat.button("Copied").last).to_be_visible()
        assert chat.page.evaluate("navigator.clipboard.readText()") == source
    assert complaints == []


def test_code_and_formulas_can_neither_run_nor_fetch(browser, url):
    hostile = [
        r"\href{javascript:window.ran=1}{a}",
        rf"\includegraphics{{{url}cat.png}}",
        r"\style{background:url(cat.png)}{a}",
        r"\text{<img src=cat.png onerror='window.ran=1'>}",
        r"a \label{log} \ref{log} \color{red} \colorbox{red}{b}",
    ]
    code = "<img src=cat.png onerror='window.ran=1'><script>window.ran=1</script>"
    # Without the server's policy, as on a static host.
    with browser.new_context(bypass_csp=True) as context:
        chat = ScriptedPage(context.new_page(), url).ready()
        show(chat.page, "".join(f"$${tex}$$\n\n" for tex in hostile) + f"```html\n{code}\n```")
        wait_for(chat.page, "#shown .hljs-tag")
        assert chat.page.locator("#shown pre").text_content().strip() == code
        assert chat.page.locator("#shown :is(a, img, script, [href], [id], [style*=url], [style*=red])").count() == 0
        assert chat.page.evaluate("window.ran") is None
        assert not [request for request in chat.requests if "cat.png" in request.url]


def test_what_cannot_be_typeset_in_time_stays_as_its_source(chat):
    endless = r"$$\def\a{xxxxxxxxxx}" + r"\edef\a{\a\a\a\a}" * 40 + r"\a$$"
    sources = [endless, r"\(\frac{1\)", r"$\nosuchcommand$"]
    show(chat.page, "\n\n".join([*sources, "```nosuchlanguage\nif 1\n```", "$z^9$"]))
    wait_for(chat.page, "#shown math")
    assert chat.page.locator("#shown > *").all_text_contents()[:-1] == [*sources, "if 1\n"]

    unmatched = "*a " * 100_000 + "b*"
    assert show(chat.page, unmatched)["text"] == unmatched


def test_an_answer_stays_readable_without_the_libraries_which_are_tried_again(browser, url):
    with browser.new_context() as context:
        page = ScriptedPage(context.new_page(), url).ready().page
        page.clock.install()
        context.route("**/temml.mjs", lambda route: route.abort())
        show(page, "$x^2$\n\n" + CODE)
        wait_for(page, "#shown .hljs-keyword")
        assert page.locator("#shown pyweb-math").text_content() == "$x^2$"

        context.unroute("**/temml.mjs")
        page.clock.fast_forward(60_000)
        show(page, "$x^2$")
        wait_for(page, "#shown msup")


def test_a_library_is_fetched_only_when_needed_and_then_works_offline(browser):
    stored = """async (ending) => {
      const keys = await (await caches.open(`pyweb-site ${new URL(".", location)}`)).keys();
      return keys.some(({ url }) => url.split("?sha256")[0].endsWith(ending));
    }"""

    def wait_until_stored(ending):
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not page.evaluate(stored, ending):
            assert time.monotonic() < deadline, f"{ending} was never stored"
            page.wait_for_timeout(50)

    with browser.new_context() as context:
        with tiny_site() as url:
            chat = ScriptedPage(context.new_page(), url).ready()
            page = chat.page
            page.evaluate("navigator.serviceWorker.register('service-worker.js')")
            page.evaluate("navigator.serviceWorker.ready.then(({ active }) => active.postMessage('keep'))")
            wait_until_stored("?current")
            show(page, "For $5 and $10:\n\n```\nreturn 1\n```")
            assert not any(page.evaluate(stored, name) for name in LIBRARIES)
            show(page, CODE)
            wait_until_stored(LIBRARIES[0])
            fetched = {request.url.rpartition("/")[2] for request in chat.requests}
            assert fetched.intersection(LIBRARIES) == {LIBRARIES[0]}
        context.new_cdp_session(page).send("Network.clearBrowserCache")
        page.reload()
        show(page, "$x^2$\n\n" + CODE)
        wait_for(page, "#shown .hljs-keyword")
        assert page.locator("#shown pyweb-math").text_content() == "$x^2$"
