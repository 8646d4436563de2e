// Fit each table and equation to the width of the article. fit.css defines the layouts.
//
// An equation is scaled down to MIN_MATH_SCALE, and then scrolls.
// A table wraps its cells and reduces its font size, and then scrolls under sticky row labels. On a narrow screen,
// a table of prose, or one whose published values would scroll out of view, stacks its cells instead.
(() => {
  const MIN_MATH_SCALE = 0.75;
  const TABLE_FONT_SIZES = ["0.85rem", "0.78rem", "0.7rem"];
  const NARROW_WIDTH = 500; // In pixels.
  const SHORT_CELL_LENGTH = 20; // In characters.
  const PROSE_CELL_LENGTH = 60;
  const PUBLISHED_PATTERN = /\b(published|paper|printed)\b/i;

  const queryAll = (selector) => [...document.querySelectorAll(`article ${selector}`)];
  const getScrollArea = (frame) => frame.querySelector(":scope > :is(div, mjx-container)");
  const getWidth = (element) => element.getBoundingClientRect().width;
  const isOverflowing = (area) => getWidth(area.firstElementChild) > getWidth(area) + 1;
  const getText = (cell) => cell.textContent.trim();

  /** Return grid[rowIndex][columnIndex], where a cell fills every position that it spans. */
  function buildGrid(rows) {
    const grid = rows.map(() => []);
    for (const [rowIndex, row] of rows.entries()) {
      let columnIndex = 0;
      for (const cell of row.cells) {
        while (grid[rowIndex][columnIndex]) columnIndex++;
        for (const spannedRow of grid.slice(rowIndex, rowIndex + cell.rowSpan)) {
          for (let offset = 0; offset < cell.colSpan; offset++) spannedRow[columnIndex + offset] = cell;
        }
      }
    }
    return grid;
  }

  /** Mark the row labels, and give each data cell its column's header. */
  function annotateCells(table) {
    const headerGrid = buildGrid([...(table.tHead?.rows ?? [])]);
    const bodyGrid = buildGrid([...table.tBodies].flatMap((body) => [...body.rows]));
    const labelCount = Math.max(1, bodyGrid[0]?.findIndex((cell) => cell.localName === "td") ?? 0);
    for (const row of [...headerGrid, ...bodyGrid]) {
      for (const cell of row.slice(0, labelCount)) cell.classList.toggle("row-label", cell.colSpan <= labelCount);
    }
    for (const row of bodyGrid) {
      // The stacked layout repeats a label that spans several rows.
      const rowElement = row.at(-1)?.parentElement;
      const inheritedLabels = row.slice(0, labelCount).filter((cell) => cell.parentElement !== rowElement);
      if (inheritedLabels.length) rowElement.dataset.group = inheritedLabels.map(getText).join(", ");
      for (const [columnIndex, cell] of row.entries()) {
        cell.classList.toggle("short-cell", getText(cell).length <= SHORT_CELL_LENGTH);
        cell.classList.toggle("empty-cell", !getText(cell) && !cell.querySelector("img, svg"));
        // An estimate wraps before its "±", and never after it.
        if (!cell.firstElementChild) cell.textContent = cell.textContent.replaceAll("± ", "±\u00a0");
        const headerCells = new Set(headerGrid.map((headerRow) => headerRow[columnIndex]).filter(Boolean));
        const header = [...headerCells].map(getText).filter(Boolean).join(" ");
        if (columnIndex >= labelCount && header) cell.dataset.header = header;
      }
    }
  }

  function wrapTable(table) {
    const frame = Object.assign(document.createElement("div"), { className: "table-frame" });
    table.before(frame);
    frame.appendChild(document.createElement("div")).append(table);
    annotateCells(table);
  }

  function updateShadows(frame) {
    const { scrollLeft, scrollWidth, clientWidth } = getScrollArea(frame);
    const isScrollable = frame.classList.contains("overflowing");
    frame.classList.toggle("clipped-left", isScrollable && scrollLeft > 1);
    frame.classList.toggle("clipped-right", isScrollable && scrollLeft + clientWidth < scrollWidth - 1);
  }

  function enableScrolling(frame) {
    const area = getScrollArea(frame);
    frame.classList.add("scroll-frame", "overflowing");
    // An equation's number lies between the scroll area and the frame's right edge.
    const rightInset = frame.getBoundingClientRect().right - area.getBoundingClientRect().right;
    frame.style.setProperty("--right-inset", `${Math.max(0, rightInset)}px`);
    area.tabIndex = 0;
    area.onscroll = () => updateShadows(frame);
    updateShadows(frame);
  }

  function setLabelOffsets(table) {
    const tableLeft = table.getBoundingClientRect().left;
    const labels = [...table.querySelectorAll(".row-label")];
    const offsets = labels.map((label) => label.getBoundingClientRect().left - tableLeft);
    labels.forEach((label, index) => label.style.setProperty("--label-offset", `${offsets[index]}px`));
  }

  function fitTable(frame) {
    const area = getScrollArea(frame);
    const table = area.firstElementChild;
    const isNarrow = getWidth(area) < NARROW_WIDTH;
    const hasProse = [...table.querySelectorAll("td")].some((cell) => getText(cell).length > PROSE_CELL_LENGTH);
    const hasManyColumns = [...table.rows].some((row) => row.cells.length > 2);
    if (isNarrow && hasProse && (hasManyColumns || isOverflowing(area))) {
      table.classList.add("stacked");
      return;
    }
    for (const fontSize of TABLE_FONT_SIZES) {
      if (!isOverflowing(area)) return;
      table.classList.add("compact");
      table.style.setProperty("--table-font-size", fontSize);
    }
    if (!isOverflowing(area)) return;
    if (isNarrow && PUBLISHED_PATTERN.test(table.innerText)) {
      table.classList.replace("compact", "stacked");
      return;
    }
    setLabelOffsets(table);
    enableScrolling(frame);
  }

  /** Scale the equations in `frames`. All reads precede all writes, since a page has hundreds. */
  function fitEquations(frames, minScale) {
    const scales = frames.map((frame) => {
      const area = getScrollArea(frame);
      return Math.min(getWidth(frame), getWidth(area)) / getWidth(area.firstElementChild);
    });
    for (const [index, frame] of frames.entries()) {
      if (!(scales[index] < 0.999)) continue; // NaN for a hidden equation.
      const scale = 0.99 * scales[index];
      frame.style.setProperty("--math-scale", Math.max(scale, minScale));
      if (scale < minScale) enableScrolling(frame);
    }
  }

  /** Fit every table and equation. Print passes `minMathScale = 0`, since it cannot scroll. */
  function fitContent(minMathScale = MIN_MATH_SCALE) {
    queryAll("table:not(.table-frame table)").forEach(wrapTable);
    for (const frame of queryAll(".overflowing")) {
      frame.classList.remove("overflowing", "clipped-left", "clipped-right");
      getScrollArea(frame).removeAttribute("tabindex");
    }
    for (const table of queryAll("table")) table.classList.remove("compact", "stacked");
    const equations = queryAll(".math:has(> mjx-container)");
    for (const frame of equations) frame.style.removeProperty("--math-scale");
    queryAll(".table-frame").forEach(fitTable);
    fitEquations(equations, minMathScale);
  }

  async function initialize() {
    const article = document.querySelector("article");
    if (!article) return;
    await window.MathJax?.startup?.promise;
    await document.fonts.ready;
    fitContent();
    let fittedWidth = article.clientWidth;
    new ResizeObserver(() => {
      if (article.clientWidth === fittedWidth) return;
      fittedWidth = article.clientWidth;
      // Deferred, because a change of height inside the callback raises a ResizeObserver loop error.
      requestAnimationFrame(() => fitContent());
    }).observe(article);
    // The content of a closed <details> has no width.
    article.addEventListener("toggle", (event) => event.target.querySelector("table, .math") && fitContent(), true);
  }

  const loaded = new Promise((resolve) => window.addEventListener("load", resolve));
  window.bookLayout = { fitContent, ready: loaded.then(initialize) };
})();
