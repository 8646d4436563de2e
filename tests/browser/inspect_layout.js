// Return the faults in the layout of a page's tables and equations. It reads geometry, and none of fit.js's classes.
({ allowScrolling }) => {
  const describe = (element) => {
    const text = (element.closest("mjx-container") ?? element).textContent;
    return `at ${innerWidth} px, <${element.localName}> ${text.replace(/\s+/g, " ").trim().slice(0, 60)}`;
  };
  const listAncestors = (element) => {
    const parent = element.parentElement;
    return parent ? [parent, ...listAncestors(parent)] : [];
  };
  // The nearest ancestor that hides part of `element` horizontally.
  const findClippingAncestor = (element) => {
    const { left, right } = element.getBoundingClientRect();
    return listAncestors(element).find((ancestor) => {
      const bounds = ancestor.getBoundingClientRect();
      if (left >= bounds.left - 2 && right <= bounds.right + 2) return false;
      return ancestor === document.documentElement || getComputedStyle(ancestor).overflowX !== "visible";
    });
  };
  const hasShadow = (area) => {
    const { content, backgroundImage, width } = getComputedStyle(area.parentElement, "::after");
    return content !== "none" && backgroundImage !== "none" && parseFloat(width) > 0;
  };
  const isScrollable = (area) => ["auto", "scroll"].includes(getComputedStyle(area).overflowX);
  const hasPublishedValues = (table) => /\b(published|paper|printed)\b/i.test(table.innerHTML.replace(/<.*?>/gs, " "));

  const faults = [];
  const tables = [...document.querySelectorAll("article table")];
  const elements = [...tables, ...document.querySelectorAll("article mjx-math")];
  for (const element of elements) {
    const area = element.checkVisibility() && findClippingAncestor(element);
    if (!area) continue;
    if (!allowScrolling) {
      faults.push(`clipped: ${describe(element)}`);
      continue;
    }
    if (!isScrollable(area) || !hasShadow(area)) faults.push(`no cue: ${describe(element)}`);
    if (element.localName !== "table") continue;
    // In a table that is not clipped, each measured value is in view with its published value and its row label.
    if (hasPublishedValues(element)) faults.push(`published values: ${describe(element)}`);
    area.scrollLeft = area.scrollWidth;
    const labels = [...element.querySelectorAll("tbody tr > :first-child, tbody th")];
    const { left, width } = area.getBoundingClientRect();
    const leavesRoomForData = labels.every((label) => label.getBoundingClientRect().right < left + 0.7 * width);
    if (labels.some(findClippingAncestor) || !leavesRoomForData) faults.push(`row labels: ${describe(element)}`);
    area.scrollLeft = 0;
  }
  return { faults, elementCount: elements.length, publishedTableCount: tables.filter(hasPublishedValues).length };
}
