// Turn the site's home page into one printable document. print_pdf.py calls these functions.

const SITE_URL = new URL(".", location.href).href;

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Return a URL's page name, such as smoothing/lemma_3. */
const getPageName = (url) => url.split("#")[0].replace(SITE_URL, "").replace(/\.html$/, "");

/** Return an ID that is unique in the whole book. */
const qualifyId = (pageName, id) => `${pageName.replaceAll("/", "-")}--${id}`;

/** Return each page's name, title and part, in the order of the sidebar. */
function listChapters() {
  return [...document.querySelectorAll(".bd-docs-nav a.internal")].map((link) => ({
    name: getPageName(link.href),
    title: link.textContent.trim(),
    part: link.closest(".bd-sidenav").previousElementSibling?.textContent.trim() ?? "",
  }));
}

/** Return a page's article, with its links and images resolved for the whole book. */
function createChapter({ name, html }, pageNames) {
  const pageUrl = `${SITE_URL}${name}.html`;
  const article = new DOMParser().parseFromString(html, "text/html").querySelector("article");
  // Code that the site collapses is omitted. Collapsed prose is expanded.
  for (const element of article.querySelectorAll("script, .headerlink, details.hide")) element.remove();
  for (const details of article.querySelectorAll("details")) details.open = true;
  // An SVG's IDs are the targets of its own url() references.
  for (const element of article.querySelectorAll("[id]:not(svg *)")) element.id = qualifyId(name, element.id);
  for (const image of article.querySelectorAll("img")) {
    image.src = new URL(image.getAttribute("src"), pageUrl);
    image.loading = "eager";
  }
  for (const link of article.querySelectorAll("a[href]")) {
    const url = new URL(link.getAttribute("href"), pageUrl);
    if (url.protocol !== "file:") continue;
    const targetName = getPageName(url.href);
    if (pageNames.includes(targetName)) link.href = `#${qualifyId(targetName, url.hash.slice(1))}`;
    else link.replaceWith(...link.childNodes);
  }
  article.id = qualifyId(name, "");
  return article;
}

function createContents(chapters) {
  const contents = createElement("nav", { className: "pdf-contents" });
  contents.append(createElement("h1", { textContent: "Contents" }));
  for (const [part, partChapters] of Map.groupBy(chapters, (chapter) => chapter.part)) {
    if (part) contents.append(createElement("p", { textContent: part }));
    for (const { name, title } of partChapters) {
      const link = createElement("a", { href: `#${qualifyId(name, "")}`, textContent: title });
      link.append(createElement("span"));
      contents.append(link);
    }
  }
  return contents;
}

async function typesetMath() {
  if (window.MathJax?.typesetPromise) return MathJax.typesetPromise();
  // The home page loads MathJax only if it has math of its own.
  window.MathJax = { options: { processHtmlClass: "tex2jax_process|mathjax_process|math|output_area" } };
  await new Promise((onload, onerror) => {
    document.head.append(createElement("script", { src: "_static/mathjax/tex-chtml.js", onload, onerror }));
  });
  return MathJax.startup.promise;
}

async function assembleBook(chapters) {
  await bookLayout.ready;
  const cover = createElement("header", { className: "pdf-cover" });
  cover.append(
    createElement("p", { textContent: listChapters()[0].title }),
    createElement("p", { textContent: document.querySelector(".component-author").textContent }),
  );
  const pageNames = chapters.map((chapter) => chapter.name);
  const book = createElement("div", { className: "bd-content" });
  book.append(cover, createContents(chapters), ...chapters.map((chapter) => createChapter(chapter, pageNames)));
  document.body.replaceChildren(book);
  await typesetMath();
  await Promise.all([...document.images].map((image) => image.decode()));
  await document.fonts.ready;
  bookLayout.fitContent(0);
}

function setPageNumbers(pageNumbers) {
  for (const link of document.querySelectorAll(".pdf-contents a")) {
    const target = link.hash.slice(1);
    if (!(target in pageNumbers)) throw Error(`the PDF has no destination ${target}`);
    link.lastElementChild.textContent = pageNumbers[target];
  }
}
