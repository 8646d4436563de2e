// Return a loaded page's links, images and faults.
async () => {
  const queryAll = (selector) => [...document.querySelectorAll(selector)];
  const describe = (element) => `<${element.localName}> ${element.textContent.trim().slice(0, 60)}`;
  const faults = [];

  // Collapsed content must fit and render too.
  for (const element of queryAll("article .toggle-hidden")) element.classList.remove("toggle-hidden");
  const collapsed = queryAll("article details:not([open])");
  const toggled = collapsed.map((details) => new Promise((resolve) => details.addEventListener("toggle", resolve)));
  for (const details of collapsed) details.open = true;
  await Promise.all(toggled);

  // MathJax prints an unknown command in red, with no error node.
  for (const error of queryAll('mjx-merror, mjx-container [mathcolor="red"]')) faults.push(`math: ${describe(error)}`);
  for (const math of queryAll(".math:not(:has(mjx-container))")) faults.push(`math: unrendered ${describe(math)}`);

  for (const image of queryAll("img")) {
    const fileName = image.src.split("/").pop().slice(0, 80);
    // Sphinx's default alt text is the file's path.
    if (!image.alt.trim() || image.alt.endsWith(fileName)) faults.push(`alt: ${fileName}`);
    await image.decode().catch(() => faults.push(`image: ${fileName}`));
  }
  for (const plot of queryAll('article svg[role="img"]:not([aria-label], [aria-hidden], :has(title))')) {
    faults.push(`alt: ${describe(plot)}`);
  }

  // The theme clips the article, so the page's scrollWidth does not reveal every overflow.
  const { clientWidth, scrollWidth } = document.documentElement;
  if (scrollWidth > clientWidth) faults.push(`overflow: the page is ${scrollWidth} px wide`);
  const checkOverflow = (element) => {
    if (element.getBoundingClientRect().right > clientWidth + 1) faults.push(`overflow: ${describe(element)}`);
    // inspect_layout.js checks the equations, whose many descendants are slow to traverse.
    else if (element.localName !== "mjx-math" && !["auto", "scroll"].includes(getComputedStyle(element).overflowX)) {
      for (const child of element.children) if (child.localName !== "mjx-assistive-mml") checkOverflow(child);
    }
  };
  queryAll("article > *").forEach(checkOverflow);

  return {
    faults,
    links: queryAll("a[href]").map((link) => link.href),
    images: queryAll("img").map((image) => image.src),
  };
}
