// Each visible text under WCAG 2's contrast of 4.5:1, whatever its size. Placeholders and disabled controls count too, and a
// gradient counts as the worst of its colours.
() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const over = (ground, colour, opacity = 1) => {
    Object.assign(pen, { fillStyle: `rgb(${ground})`, globalAlpha: 1 }).fillRect(0, 0, 1, 1);
    Object.assign(pen, { fillStyle: colour, globalAlpha: opacity }).fillRect(0, 0, 1, 1);
    return [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  };
  const linear = (byte) => (byte / 255 <= 0.04045 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const ratio = (...pair) => (Math.max(...pair.map(luminance)) + 0.05) / (Math.min(...pair.map(luminance)) + 0.05);

  function behind(node) {
    if (!node) return { grounds: [[255, 255, 255]], opacity: 1 };
    const [outer, style] = [behind(node.parentElement), getComputedStyle(node)];
    const opacity = outer.opacity * style.opacity;
    const plain = outer.grounds.map((ground) => over(ground, style.backgroundColor, opacity));
    const stops = style.backgroundImage.match(/(rgba?|color|oklab|oklch)\([^)]*\)/g) ?? ["transparent"];
    return { grounds: plain.flatMap((ground) => stops.map((stop) => over(ground, stop, opacity))), opacity };
  }

  const faint = new Set();
  for (const node of document.body.querySelectorAll("*")) {
    if (!node.checkVisibility({ visibilityProperty: true, opacityProperty: true })) continue;
    const own = [...node.childNodes].filter((child) => child instanceof Text).map((child) => child.data).join("").trim();
    const typed = node.matches("select, textarea, input:not([type=range], [type=radio], [type=checkbox])") && node.value;
    for (const [text, pseudo] of [[own || typed, null], [node.placeholder, "::placeholder"]].filter(([text]) => text)) {
      const [{ grounds, opacity }, style] = [behind(node), getComputedStyle(node, pseudo)];
      const worst = Math.min(...grounds.map((ground) => ratio(ground, over(ground, style.color, opacity * (pseudo ? style.opacity : 1)))));
      if (worst < 4.5) faint.add(`${worst.toFixed(2)}: ${text.slice(0, 40)}`);
    }
  }
  return [...faint];
}
