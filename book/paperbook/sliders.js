// Show the frame that the sliders name. Frames are in row-major order: [readout, ...path numbers].
for (const root of document.querySelectorAll(".explorer:not([data-ready])")) {
  const { texts, frames, paths } = JSON.parse(root.querySelector("script").textContent);
  const show = () => {
    let place = 0;
    root.querySelectorAll("input").forEach((input, slider) => {
      const text = texts[slider][input.valueAsNumber];
      input.setAttribute("aria-valuetext", text);
      input.nextElementSibling.textContent = text;
      place = place * texts[slider].length + input.valueAsNumber;
    });
    const [readout, ...chosen] = frames[place];
    root.querySelector(".readout").textContent = readout;
    root.querySelectorAll(".plot path").forEach((path, index) => path.setAttribute("d", paths[chosen[index]]));
  };
  root.addEventListener("input", show);
  // Going back to a page restores its sliders without an input event.
  window.addEventListener("pageshow", show);
  root.dataset.ready = "";
}
