// node holders.js SCENARIO [COUNT] fills the heap and prints "ready". A line with a file's name then has it write a snapshot,
// and print how many collections there have been.
"use strict";
const { EventEmitter } = require("node:events");
const { PerformanceObserver } = require("node:perf_hooks");
const readline = require("node:readline");
const v8 = require("node:v8");
const { Worker, isMainThread, parentPort, workerData } = require("node:worker_threads");

class Order {
  constructor(id) {
    this.id = id;
    this.note = `order number ${id}`.toUpperCase();
  }
}

class Event {
  constructor(next) {
    this.next = next;
    this.body = [1, 2, 3, 4];
  }
}

const shop = { byId: new Map(), name: "shop" };
const seen = new Set();
const backlog = [];
const bus = new EventEmitter().setMaxListeners(0);
const buffers = [];
const titles = [];
const sessions = {};
const weak = [];
let newest = null;
let gate;
let remember;
let sink;

const orders = (count) => Array.from({ length: count }, (_, id) => new Order(id));

function makeGarbage(count) {
  setInterval(() => {
    for (let i = 0; i < count; i++) sink = orders(100);
  }, 1);
}

// The first thousand events are made anew all the time, and the backlog is worked off as fast as it is filled.
function busy(count) {
  for (let id = 0; id < count; id++) {
    shop.byId.set(id, new Order(id));
    newest = new Event(newest);
    if (id % 2) backlog.push(new Order(id));
  }
  makeGarbage(30);
  setInterval(() => {
    for (let i = 0; i < 1000; i++) newest = newest.next;
    for (let i = 0; i < 1000; i++) newest = new Event(newest);
  }, 1);
  setInterval(() => backlog.push(new Order(backlog.shift().id)), 20);
}

function listen(order) {
  bus.on("tick", function onTick() {
    return order;
  });
}

function wait(order) {
  gate.then(() => order);
}

function delay(order) {
  setTimeout(() => order, 3_600_000);
}

function memoize(count) {
  const results = orders(count);
  return () => results;
}

async function consume(count) {
  const batch = orders(count);
  await new Promise((resolve) => setTimeout(resolve, 7_200_000));
  return batch;
}

function shapes(count) {
  gate = new Promise(() => {});
  orders(count).forEach((order) => shop.byId.set(order.id, order));
  orders(count).forEach((order) => seen.add(order));
  orders(count).forEach((order) => (sessions[`token${order.id}`] = order));
  [listen, wait, delay].forEach((keep) => orders(count).forEach(keep));
  remember = memoize(count);
  consume(count);
  globalThis.audit = orders(count);
  for (let i = 0; i < 20; i++) {
    buffers.push(Buffer.alloc(1 << 20, i + 1).subarray(0, 10));
    titles.push(String(i).padEnd(500_000, "page ").toUpperCase().slice(0, 40));
  }
  // They are nearer to the orders than the variables that keep them are.
  weak.push(new WeakRef(shop.byId), new WeakMap([[remember(), 1]]), new WeakSet([globalThis.audit]));
}

const scenarios = {
  busy,
  shapes,
  garbage: makeGarbage,
  leaks(count) {
    setInterval(() => orders(count).forEach((order) => seen.add(order)), 10);
    makeGarbage(3);
  },
  secret(count) {
    sessions[process.env.SECRET] = orders(count);
    shop.byId.set(process.env.SECRET, orders(count));
  },
  worker(count) {
    orders(count).forEach((order) => seen.add(order));
    return new Promise((resolve) => new Worker(__filename, { workerData: 2 * count }).on("message", resolve));
  },
};

async function main() {
  let collections = 0;
  new PerformanceObserver((list) => (collections += list.getEntries().length)).observe({ entryTypes: ["gc"] });
  await scenarios[process.argv[2]](Number(process.argv[3]));
  console.log("ready");
  const input = readline.createInterface({ input: process.stdin }).on("close", () => process.exit(sink === shop ? 1 : 0));
  input.on("line", (file) => console.log(v8.writeHeapSnapshot(file) && collections));
}

if (isMainThread) {
  main();
} else {
  orders(workerData).forEach((order) => backlog.push(order));
  parentPort.on("message", () => backlog).postMessage("ready");
}
