// Replaces each timeline's picture with a zoomable canvas. The data comes from timeline.py.

// The margins and heights are in CSS pixels. SHORTEST_SECONDS limits the zoom.
const LEFT = 48, RIGHT = 12, AXIS = 34, POWER = 110, GAP = 16, SHORTEST_SECONDS = 1e-7;
// Arrows are drawn when no more than this many are in view, on a canvas of 1,000 pixels.
const MOST_ARROWS = 250;

const channels = colour => [1, 3, 5].map(at => parseInt(colour.slice(at, at + 2), 16));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

async function unpack(text, Type) {
  const packed = new Blob([Uint8Array.from(atob(text), c => c.charCodeAt(0))]).stream();
  return new Type(await new Response(packed.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
}

// Unpack the arrays of an object that `types` names, and keep its other fields.
async function unpacked(fields, types) {
  const arrays = Object.entries(types).map(async ([name, Type]) => [name, await unpack(fields[name], Type)]);
  return {...fields, ...Object.fromEntries(await Promise.all(arrays))};
}

// Return the index of the last piece that begins at or before a time, or -1 if there is none.
function pieceAt(edges, seconds) {
  let low = -1, high = edges.length;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (edges[middle] <= seconds) low = middle; else high = middle;
  }
  return low;
}

// Return a round tick spacing that divides a span into at most `count` steps.
function roundStep(span, count) {
  const decade = 10 ** Math.floor(Math.log10(span / count));
  return [1, 2, 5, 10].map(factor => factor * decade).find(step => step >= span / count);
}

// Format a duration with three significant digits, in s, ms or µs.
function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

// Return the distance of a point from the line between two others.
function distance([x, y], [x0, y0], [x1, y1]) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const along = clamp(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1), 0, 1);
  return Math.hypot(x - x0 - along * dx, y - y0 - along * dy);
}

// Split the joined arrays of pieces into lanes, and work out how far each piece's colour is from white.
function lanesOf(data, pieces) {
  const [phases, activities] = [data.phases, data.activities].map(
    named => named.map(([, colour]) => colour && channels(colour)));
  const kinds = activities.length, darkness = new Float32Array(3 * pieces.labels.length);
  pieces.fractions.forEach((fraction, index) => {
    const piece = Math.floor(index / kinds), colour = activities[index % kinds] ?? phases[pieces.phases[piece]];
    for (let channel = 0; channel < 3; channel++)
      darkness[3 * piece + channel] += fraction * (255 - colour[channel]) / 255;
  });
  let end = 0;
  return data.lanes.map(([rank, title, description, count], row) => {
    const first = end, own = (values, each) => values.subarray(each * first, each * (first + count));
    end += count;
    return {rank, title, description, edges: pieces.edges.subarray(first + row, end + row + 1),
            phases: own(pieces.phases, 1), labels: own(pieces.labels, 1),
            fractions: own(pieces.fractions, kinds), darkness: own(darkness, 3)};
  });
}

class Timeline {
  static async of(figure) {
    const data = JSON.parse(figure.querySelector("[type='application/json']").textContent);
    const pieces = await unpacked(data.pieces,
      {edges: Float64Array, fractions: Uint8Array, phases: Uint16Array, labels: Uint32Array});
    const arrows = await unpacked(data.arrows,
      {sources: Uint16Array, targets: Uint16Array, sent: Float64Array, received: Float64Array, bytes: Float64Array});
    const power = data.power.map(curve => unpacked(curve, {edges: Float64Array, watts: Float64Array}));
    return new Timeline(figure, data, lanesOf(data, pieces), arrows, await Promise.all(power));
  }

  constructor(figure, data, allLanes, arrows, power) {
    // `lanes` are those in view, and the first of them is number `top` of `allLanes`.
    Object.assign(this, {data, allLanes, arrows, power, lanes: allLanes, top: 0, drawnArrows: []});
    this.lanesHeight = clamp(36 * this.lanes.length, 110, 560);
    this.axisTop = this.lanesHeight + (this.power.length ? GAP + POWER : 0);
    [this.first, this.last] = this.data.span;
    this.canvas = figure.querySelector("canvas");
    this.reading = figure.querySelector(".reading");
    this.shown = figure.querySelector(".shown");
    this.messages = figure.querySelector(".messages");
    figure.classList.add("live");
    this.listen(figure);
    new ResizeObserver(() => this.draw()).observe(figure);
  }

  get width() { return this.canvas.clientWidth - LEFT - RIGHT; }
  x(seconds) { return LEFT + this.width * (seconds - this.first) / (this.last - this.first); }
  y(row) { return (row - this.top + 0.5) * this.lanesHeight / this.lanes.length; }
  seconds(x) { return this.first + (this.last - this.first) * (x - LEFT) / this.width; }

  // Display `span` seconds starting at `first`, within the limits of the run.
  show(first, span) {
    const [start, end] = this.data.span;
    span = Math.min(span, end - start);
    this.first = clamp(first, start, end - span);
    this.last = this.first + span;
    this.draw();
  }

  zoom(factor, around = (this.first + this.last) / 2) {
    const span = this.last - this.first;
    factor = Math.max(factor, SHORTEST_SECONDS / span);
    this.show(around - (around - this.first) * factor, span * factor);
  }

  // Display only the ranks from `low` to `high`, unless there are none.
  showRanks(low, high) {
    const lanes = this.allLanes.filter(lane => low <= lane.rank && lane.rank <= high);
    if (lanes.length) Object.assign(this, {lanes, top: this.allLanes.indexOf(lanes[0])});
    this.draw();
  }

  listen(figure) {
    for (const button of figure.querySelectorAll("button"))
      button.onclick = () => this.zoom(Number(button.value));
    const ranks = [...figure.querySelectorAll("input")];
    for (const input of ranks)
      input.oninput = () => this.showRanks(...ranks.map(each => Number(each.value || each.defaultValue)));
    this.canvas.addEventListener("wheel", event => {
      event.preventDefault();
      this.zoom(event.deltaY < 0 ? 0.8 : 1.25, this.seconds(event.offsetX));
    }, {passive: false});
    let held = null;
    this.canvas.onpointerdown = event => {
      held = this.seconds(event.offsetX);
      this.canvas.setPointerCapture(event.pointerId);
      this.describe(event.offsetX, event.offsetY);
    };
    this.canvas.onpointerup = this.canvas.onpointercancel = () => { held = null; };
    this.canvas.onpointermove = event => {
      const seconds = this.seconds(event.offsetX);
      if (held === null) this.describe(event.offsetX, event.offsetY);
      else this.show(this.first + held - seconds, this.last - this.first);
    };
  }

  // Name the burst or call under the pointer, any message there, and the power at that time.
  describe(x, y) {
    const lane = this.lanes[Math.floor(y / this.lanesHeight * this.lanes.length)], seconds = this.seconds(x);
    const facts = lane ? [lane.description, ...this.pieceFacts(lane, pieceAt(lane.edges, seconds))] : [];
    const away = arrow => distance([x, y], ...this.ends(arrow));
    const [arrow] = this.drawnArrows.filter(each => lane && away(each) < 4).sort((a, b) => away(a) - away(b));
    if (arrow !== undefined) {
      const {sources, targets, bytes, sent, received} = this.arrows;
      const [source, target] = [sources, targets].map(rows => this.allLanes[rows[arrow]].rank);
      const size = `${bytes[arrow].toLocaleString("en")} byte${bytes[arrow] === 1 ? "" : "s"}`;
      facts.push(`message of ${size} from rank ${source} to ${target}: ${duration(received[arrow] - sent[arrow])}`);
    }
    for (const curve of this.power) {
      const watts = curve.watts[pieceAt(curve.edges, seconds)];
      if (Number.isFinite(watts)) facts.push(`${curve.name} ${Number(watts.toPrecision(3))} W`);
    }
    this.reading.textContent = facts.join(" · ");
  }

  // Return a piece's phase, label and length. A mixture also gets the shares of its activities.
  pieceFacts(lane, piece) {
    const label = this.data.labels[lane.labels[piece]], kinds = this.data.activities.length;
    if (!label) return [];
    const shares = this.data.activities
      .map(([name], kind) => [Math.round(lane.fractions[kinds * piece + kind] / 2.55), name])
      .filter(([percent]) => 0 < percent && percent < 100).map(([percent, name]) => `${percent}% ${name}`);
    const length = duration(lane.edges[piece + 1] - lane.edges[piece]);
    return [this.data.phases[lane.phases[piece]][0], [`${label}: ${length}`, ...shares].join(", ")];
  }

  draw() {
    if (this.width <= 0) return;
    const pen = this.canvas.getContext("2d"), height = this.axisTop + AXIS;
    this.canvas.style.height = `${height}px`;
    this.canvas.width = this.canvas.clientWidth * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, {font: "12px system-ui, sans-serif", textBaseline: "middle", textAlign: "right"});
    this.drawLanes(pen);
    if (this.arrows.sent.length) this.drawArrows(pen);
    if (this.power.length) this.drawPower(pen);
    this.drawAxis(pen);
    this.shown.textContent = `${duration(this.last - this.first)} shown`;
  }

  // Fill one lane's row of pixels. Each pixel mixes its pieces' colours in proportion to their time.
  mix(lane, pixels, columns) {
    const darkness = new Float32Array(3 * columns), scale = columns / (this.last - this.first);
    for (let piece = Math.max(pieceAt(lane.edges, this.first), 0);
         piece < lane.labels.length && lane.edges[piece] < this.last; piece++) {
      const from = clamp((lane.edges[piece] - this.first) * scale, 0, columns);
      const to = clamp((lane.edges[piece + 1] - this.first) * scale, 0, columns);
      for (let column = Math.floor(from); column < to; column++) {
        const share = Math.min(to, column + 1) - Math.max(from, column);
        for (let channel = 0; channel < 3; channel++)
          darkness[3 * column + channel] += share * lane.darkness[3 * piece + channel];
      }
    }
    for (let index = 0; index < 4 * columns; index++)
      pixels[index] = 255 - (index % 4 < 3 ? darkness[index - (index >> 2)] : 0);
  }

  drawLanes(pen) {
    const count = this.lanes.length, each = this.lanesHeight / count;
    const columns = Math.round(this.width * devicePixelRatio), image = new ImageData(columns, count);
    this.lanes.forEach((lane, row) => this.mix(lane, image.data.subarray(4 * columns * row), columns));
    const picture = new OffscreenCanvas(columns, count);
    picture.getContext("2d").putImageData(image, 0, 0);
    pen.imageSmoothingEnabled = each < 1;
    pen.drawImage(picture, LEFT, 0, this.width, this.lanesHeight);
    this.lanes.forEach((lane, row) => {
      if (row && each > 10) pen.clearRect(LEFT, row * each - 1, this.width, 2);
      if (row % Math.ceil(16 / each) === 0) pen.fillText(lane.title, LEFT - 6, Math.max((row + 0.5) * each, 6));
    });
    pen.save();
    Object.assign(pen, {font: "bold 20px sans-serif", textAlign: "center", lineWidth: 3,
                        fillStyle: this.data.faultColour, strokeStyle: "white"});
    for (const [seconds, row] of this.data.faults)
      if (this.first <= seconds && seconds <= this.last && this.lanes[row - this.top])
        for (const way of ["strokeText", "fillText"]) pen[way]("×", this.x(seconds), this.y(row));
    pen.restore();
  }

  // Return the points at which a message was sent and received.
  ends(arrow) {
    const {sources, targets, sent, received} = this.arrows;
    return [[this.x(sent[arrow]), this.y(sources[arrow])], [this.x(received[arrow]), this.y(targets[arrow])]];
  }

  // Draw the messages of the ranks and times in view, if they are few enough to tell apart.
  drawArrows(pen) {
    const {sources, targets, sent, received} = this.arrows, inView = [];
    for (let arrow = 0; arrow < sent.length && sent[arrow] <= this.last; arrow++)
      if (received[arrow] >= this.first && (this.lanes[sources[arrow] - this.top] || this.lanes[targets[arrow] - this.top]))
        inView.push(arrow);
    const areTooMany = inView.length > MOST_ARROWS * this.width / 1000;
    const count = `${inView.length.toLocaleString("en")} message${inView.length === 1 ? "" : "s"}`;
    const sample = this.data.isThinned ? " of the sample" : "";
    this.messages.textContent = areTooMany ? "Zoom in to see the messages." : `The arrows show ${count}${sample}.`;
    this.drawnArrows = areTooMany ? [] : inView;
    const path = new Path2D();
    for (const [[x0, y0], [x1, y1]] of this.drawnArrows.map(arrow => this.ends(arrow))) {
      path.moveTo(x0, y0);
      path.lineTo(x1, y1);
      for (const turn of [-0.35, 0.35]) {
        const angle = Math.atan2(y1 - y0, x1 - x0) + turn;
        path.lineTo(x1 - 9 * Math.cos(angle), y1 - 9 * Math.sin(angle));
      }
      path.lineTo(x1, y1);
    }
    pen.save();
    pen.beginPath(), pen.rect(LEFT, 0, this.width, this.lanesHeight), pen.clip();
    // A white outline keeps an arrow visible on a dark call.
    for (const [strokeStyle, lineWidth] of [["white", 3], ["black", 1.2]])
      Object.assign(pen, {strokeStyle, lineWidth, lineJoin: "round"}).stroke(path);
    pen.fill(path);
    pen.restore();
  }

  drawPower(pen) {
    const peak = curve => curve.watts.reduce((most, watts) => (watts > most ? watts : most), 1);
    const top = 1.1 * Math.max(...this.power.map(peak)), step = roundStep(top, 3);
    const y = watts => this.axisTop - POWER * watts / top;
    for (let watts = 0; watts <= top; watts += step) {
      pen.fillText(`${Number(watts.toPrecision(3))} W`, LEFT - 4, y(watts) - (watts ? 0 : 4));
      pen.save(), pen.fillStyle = "#dde1e6", pen.fillRect(LEFT, y(watts), this.width, 1), pen.restore();
    }
    for (const curve of this.power) {
      const x = edge => clamp(this.x(curve.edges[edge]), LEFT, LEFT + this.width);
      pen.save();
      Object.assign(pen, {strokeStyle: curve.colour, lineWidth: 2});
      pen.setLineDash(curve.isEstimate ? [6, 4] : []);
      pen.beginPath();
      for (let piece = Math.max(pieceAt(curve.edges, this.first), 0), isJoined = false;
           piece < curve.watts.length && curve.edges[piece] < this.last; piece++) {
        pen[isJoined ? "lineTo" : "moveTo"](x(piece), y(curve.watts[piece]));
        pen.lineTo(x(piece + 1), y(curve.watts[piece]));
        isJoined = Number.isFinite(curve.watts[piece]);
      }
      pen.stroke();
      pen.restore();
    }
  }

  drawAxis(pen) {
    const step = roundStep(this.last - this.first, this.width / 90);
    const digits = Math.max(0, -Math.floor(Math.log10(step)));
    pen.textAlign = "center";
    pen.fillRect(LEFT, this.axisTop, this.width, 1);
    for (let tick = Math.ceil(this.first / step); tick * step <= this.last; tick++) {
      pen.fillRect(this.x(tick * step), this.axisTop, 1, 4);
      pen.fillText((tick * step).toFixed(digits), this.x(tick * step), this.axisTop + 12);
    }
    pen.fillText("Time (s)", LEFT + this.width / 2, this.axisTop + 27);
  }
}

for (const figure of document.querySelectorAll("figure.timeline")) await Timeline.of(figure);
