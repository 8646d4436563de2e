// Make search excerpts plain text. Sphinx reads them from a page's HTML, where math is still TeX.
document.addEventListener("DOMContentLoaded", () => {
  if (typeof Search === "undefined") return;

  const SYMBOLS = {
    ...{ alpha: "α", beta: "β", gamma: "γ", delta: "δ", epsilon: "ε", varepsilon: "ε", eta: "η", theta: "θ" },
    ...{ kappa: "κ", lambda: "λ", mu: "μ", pi: "π", rho: "ρ", sigma: "σ", tau: "τ", phi: "φ", Phi: "Φ", ell: "ℓ" },
    ...{ le: "≤", leq: "≤", ge: "≥", geq: "≥", ne: "≠", in: "∈", to: "→", infty: "∞", times: "×", approx: "≈" },
  };
  // Source code is excluded because a plot's label may be TeX too.
  const EXCLUDED_SELECTOR = ".cell_input, .eqno, .headerlink, script, style";

  /** Return `tex` as Unicode, or a placeholder if it needs more than symbols and one-character subscripts. */
  function convertTex(tex) {
    const text = tex
      .replace(/^\s*\\[([]|\\[)\]]\s*$/g, "")
      .replace(/\\([A-Za-z]+)/g, (command, name) => SYMBOLS[name] ?? command)
      .replace(/_(\d)/g, (_, digit) => "₀₁₂₃₄₅₆₇₈₉"[digit])
      .replace(/\^(\d)/g, (_, digit) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[digit]);
    return /[\\{}^&$]/.test(text) ? "[formula]" : text;
  }

  Search.htmlToText = (html, anchor) => {
    // Only the article is parsed: every result fetches a page, and the rest of it is navigation.
    const articleHtml = html.slice(html.indexOf("<article"), html.lastIndexOf("</article>"));
    const { body } = new DOMParser().parseFromString(articleHtml, "text/html");
    for (const element of body.querySelectorAll(EXCLUDED_SELECTOR)) element.remove();
    for (const math of body.querySelectorAll(".math")) math.textContent = convertTex(math.textContent);
    const section = anchor && body.ownerDocument.getElementById(anchor.slice(1));
    return (section || body).textContent.replace(/\s+/g, " ");
  };
});
