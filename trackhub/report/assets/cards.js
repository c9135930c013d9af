// A card is drawn when it nears the window, and again after a change only once it is there.

const CARDS_AT_ONCE = 4;
const nearCards = new Set();
const staleCards = new Set();
const busyCards = new Set();
const unansweredCards = new Set(); // They are drawn again when the server next answers.
const cardWatcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) nearCards[isIntersecting ? "add" : "delete"](target);
    drawSoon();
  },
  { rootMargin: "300px" },
);
let drawTimer;

function drawSoon() {
  clearTimeout(drawTimer);
  drawTimer = setTimeout(async () => {
    // The card that has waited longest is first, so that a live run's changes cannot starve any.
    const next = [...nearCards].filter((card) => staleCards.has(card) && !busyCards.has(card));
    const [card] = next.sort((one, other) => (one.drawnAt ?? 0) - (other.drawnAt ?? 0));
    if (!card || busyCards.size >= CARDS_AT_ONCE) return;
    staleCards.delete(card);
    busyCards.add(card);
    drawSoon();
    try {
      await card.draw();
    } catch (error) {
      if (!(error instanceof NoAnswer)) throw error;
      unansweredCards.add(card);
    } finally {
      busyCards.delete(card);
      const isWaiting = staleCards.has(card) || unansweredCards.has(card);
      Object.assign(card, { ariaBusy: `${isWaiting}`, drawnAt: performance.now() });
      drawSoon();
    }
  });
}

function redraw(cards = document.querySelectorAll(".card")) {
  for (const card of cards) {
    staleCards.add(card);
    unansweredCards.delete(card);
    card.ariaBusy = "true";
  }
  drawSoon();
}

function forgetCards(holder) {
  for (const card of [holder, ...holder.querySelectorAll(".card")]) {
    cardWatcher.unobserve(card);
    nearCards.delete(card);
    staleCards.delete(card);
    unansweredCards.delete(card);
  }
  holder.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
}

// `id` names the card in the address.
function card(id, title, draw, ...children) {
  const widen = button({ className: "widen", title: "Enlarge or shrink" });
  const tools = element("div", { className: "tools" }, widen);
  const heading = element("div", { className: "heading" }, element("h3", { title }, title), tools);
  const made = element("article", { className: "card", draw, tools }, heading, ...children);
  if (made.querySelector(".frame, .sweep")) tools.prepend(saveMenu(title));
  made.classList.toggle("wide", view.wide.has(id));
  widen.onclick = () => {
    setMember(view.wide, id, made.classList.toggle("wide"));
    made.scrollIntoView({ block: "nearest" });
    redraw([made]);
  };
  cardWatcher.observe(made);
  redraw([made]);
  return made;
}
