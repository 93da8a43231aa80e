const tip = document.getElementById("tip");

document.addEventListener("mousemove", (event) => {
  const text = event.target.dataset?.tip;
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  const room = document.documentElement;
  const below = event.clientY + 16;
  const fitsBelow = below + tip.offsetHeight <= room.clientHeight;
  const left = Math.min(event.clientX + 12, room.clientWidth - tip.offsetWidth - 4);
  tip.style.left = `${Math.max(0, left)}px`;
  tip.style.top = `${fitsBelow ? below : event.clientY - tip.offsetHeight - 8}px`;
});
