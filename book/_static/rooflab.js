// Search ranks passages by the best partial match, so that a whole error message, pasted, finds its fix.
(() => {
  const MOST_HITS = 20, MOST_PER_PAGE = 3, SNIPPET = 260;

  // Whole words, their parts (OutOfResources, 9070XT, waves_per_eu), and each two parts in a row.
  function terms(text) {
    const stem = (word) => word.toLowerCase().replace(/(?<=[a-z]{3})s$/, "");
    const parts = (text.match(/\p{Lu}+(?!\p{Ll})|\p{Lu}?\p{Ll}+|\d+/gu) ?? []).map(stem);
    const words = (text.match(/[\p{L}\d_]+/gu) ?? []).map(stem);
    return new Set([...words, ...parts, ...parts.slice(1).map((part, i) => `${parts[i]} ${part}`)]);
  }

  // BM25, with a term counted once a passage, and more where it is in a heading or the page's title.
  function rank(query) {
    const asked = [...terms(query)];
    const passages = PASSAGES.map(([url, title, heading, text]) =>
      ({ url, title, heading, text, inText: terms(text), inHeading: terms(heading), inTitle: terms(title) }));
    const usual = passages.reduce((sum, each) => sum + each.inText.size, 0) / passages.length;
    const rarity = asked.map((term) =>
      Math.log(passages.length / (1 + passages.filter((each) => each.inText.has(term)).length)));
    for (const each of passages) {
      const wordy = each.text.replace(/[\d\s]/g, "").length / each.text.length;  // A row of figures explains little.
      const weight = (0.6 + 0.5 * wordy) / (0.9 + 0.1 * each.inText.size / usual);
      each.score = asked.reduce((sum, term, i) => sum + rarity[i] *
        Math.max(weight * each.inText.has(term), 1.3 * each.inHeading.has(term), 2 * each.inTitle.has(term)), 0);
    }
    const hits = [], page = (hit) => hit.url.split("#")[0];
    for (const each of passages.filter((each) => each.score > 0).sort((a, b) => b.score - a.score)) {
      const near = hits.filter((hit) => page(hit) == page(each));
      const titled = asked.every((term) => each.inTitle.has(term) || !each.inText.has(term));
      if (hits.length == MOST_HITS || each.score < (hits[0]?.score ?? 0) / 3) break;
      if (near.length < (titled ? 1 : MOST_PER_PAGE) && !near.some((hit) => hit.heading == each.heading)) {
        hits.push(titled && !asked.some((term) => each.inHeading.has(term) && !each.inTitle.has(term))
          ? { ...each, url: page(each) } : each);
      }
    }
    return hits;
  }

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function show(query, results) {
    const longest = (query.toLowerCase().match(/[\p{L}\d_]+/gu) ?? []).sort((a, b) => b.length - a.length);
    const items = rank(query).map(({ url, title, heading, text }) => {
      const at = longest.map((word) => text.toLowerCase().indexOf(word)).find((at) => at >= 0) ?? 0;
      const from = at < SNIPPET / 2 ? 0 : text.lastIndexOf(" ", at - SNIPPET / 4) + 1;
      const snippet = (from ? "… " : "") + text.slice(from, from + SNIPPET) + (text.length > from + SNIPPET ? " …" : "");
      const name = heading == title ? title : `${title} › ${heading}`;
      return element("li", {}, element("a", { href: url }, name), element("p", { className: "context" }, snippet));
    });
    results.append(items.length ? element("ul", { className: "search" }, ...items) : element("p", {}, "Nothing matches."));
  }

  document.addEventListener("DOMContentLoaded", () => {
    const results = document.getElementById("search-results"), query = new URLSearchParams(location.search).get("q");
    if (results && query) {
      document.querySelector(".bd-search-container input[name=q]").value = query;
      show(query, results);
    }
    // On a phone the page's contents are a drawer, which would stay over the section that was chosen.
    const drawer = document.getElementById("pst-secondary-sidebar-modal");
    drawer?.addEventListener("click", (event) => event.target.closest("a") && drawer.close());
  });
})();
