// Replaces each timeline's picture with a zoomable canvas. The data comes from timeline.py.

// The margins and heights are in CSS pixels. SHORTEST_SECONDS limits the zoom.
const LEFT = 48, RIGHT = 12, AXIS = 34, POWER = 110, GAP = 16, SHORTEST_SECONDS = 1e-7;

const unpack = (text, Type) => new Type(Uint8Array.from(atob(text), c => c.charCodeAt(0)).buffer);
const channels = colour => [1, 3, 5].map(at => parseInt(colour.slice(at, at + 2), 16));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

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

class Timeline {
  constructor(figure) {
    this.data = JSON.parse(figure.querySelector("[type='application/json']").textContent);
    this.lanes = this.data.lanes.map(lane => ({
      title: lane.title,
      edges: unpack(lane.edges, Float64Array),
      computing: unpack(lane.computing, Uint8Array),
      inMpi: unpack(lane.inMpi, Uint8Array),
      phases: unpack(lane.phases, Uint16Array),
      labels: unpack(lane.labels, Uint16Array),
    }));
    this.power = this.data.power.map(curve => (
      {...curve, edges: unpack(curve.edges, Float64Array), watts: unpack(curve.watts, Float64Array)}));
    this.lanesHeight = clamp(30 * this.lanes.length, 60, 560);
    this.axisTop = this.lanesHeight + (this.power.length ? GAP + POWER : 0);
    [this.first, this.last] = this.data.span;
    this.canvas = figure.querySelector("canvas");
    this.reading = figure.querySelector(".reading");
    this.shown = figure.querySelector(".shown");
    figure.classList.add("live");
    this.listen(figure);
    new ResizeObserver(() => this.draw()).observe(figure);
  }

  get width() { return this.canvas.clientWidth - LEFT - RIGHT; }
  x(seconds) { return LEFT + this.width * (seconds - this.first) / (this.last - this.first); }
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

  listen(figure) {
    for (const button of figure.querySelectorAll("button"))
      button.onclick = () => this.zoom(Number(button.value));
    this.canvas.addEventListener("wheel", event => {
      event.preventDefault();
      this.zoom(event.deltaY < 0 ? 0.8 : 1.25, this.seconds(event.offsetX));
    }, {passive: false});
    let held = null;
    this.canvas.onpointerdown = event => {
      held = this.seconds(event.offsetX);
      this.canvas.setPointerCapture(event.pointerId);
      this.describe(held, event.offsetY);
    };
    this.canvas.onpointerup = this.canvas.onpointercancel = () => { held = null; };
    this.canvas.onpointermove = event => {
      const seconds = this.seconds(event.offsetX);
      if (held === null) this.describe(seconds, event.offsetY);
      else this.show(this.first + held - seconds, this.last - this.first);
    };
  }

  // Name the burst or call under the pointer, and give the power at that time.
  describe(seconds, y) {
    const lane = this.lanes[Math.floor(y / this.lanesHeight * this.lanes.length)], facts = [];
    const piece = lane ? pieceAt(lane.edges, seconds) : -1;
    if (lane?.labels[piece] !== undefined) {
      facts.push(`rank ${lane.title}`, this.data.phases[lane.phases[piece]].name);
      const length = duration(lane.edges[piece + 1] - lane.edges[piece]);
      facts.push(`${this.data.labels[lane.labels[piece]]}: ${length}`);
    }
    for (const curve of this.power) {
      const watts = curve.watts[pieceAt(curve.edges, seconds)];
      if (Number.isFinite(watts)) facts.push(`${curve.name} ${Number(watts.toPrecision(3))} W`);
    }
    this.reading.textContent = facts.join(" · ");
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
    if (this.power.length) this.drawPower(pen);
    this.drawAxis(pen);
    this.shown.textContent = `${duration(this.last - this.first)} shown`;
  }

  // Fill one lane's row of pixels. Each pixel mixes its pieces' colours in proportion to their time.
  mix(lane, pixels, columns) {
    const darkness = new Float32Array(3 * columns), scale = columns / (this.last - this.first);
    const mpi = channels(this.data.mpiColour), colours = this.data.phases.map(p => channels(p.colour));
    for (let piece = Math.max(pieceAt(lane.edges, this.first), 0);
         piece < lane.labels.length && lane.edges[piece] < this.last; piece++) {
      const [from, to] = [piece, piece + 1].map(
        edge => clamp((lane.edges[edge] - this.first) * scale, 0, columns));
      const own = colours[lane.phases[piece]].map((value, channel) =>
        (lane.computing[piece] * (255 - value) + lane.inMpi[piece] * (255 - mpi[channel])) / 255);
      for (let column = Math.floor(from); column < to; column++) {
        const share = Math.min(to, column + 1) - Math.max(from, column);
        own.forEach((value, channel) => { darkness[3 * column + channel] += share * value; });
      }
    }
    for (let column = 0; column < columns; column++)
      pixels.set([0, 1, 2].map(c => 255 - darkness[3 * column + c]).concat(255), 4 * column);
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
    for (const [seconds, row] of this.data.faults.filter(([at]) => this.first <= at && at <= this.last))
      for (const way of ["strokeText", "fillText"]) pen[way]("×", this.x(seconds), (row + 0.5) * each);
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

for (const figure of document.querySelectorAll("figure.timeline")) new Timeline(figure);
