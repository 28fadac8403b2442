// An Express application. It prints its address, and /cart keeps something of each request.
"use strict";
const express = require("express");

const app = express();
app.locals.visits = [];

app.get("/cart", (request, response) => {
  app.locals.visits.push({ request, items: new Array(1000).fill(0) });
  response.json({ visits: app.locals.visits.length });
});

app.get("/plain", (_, response) => response.json({ items: new Array(10_000).fill(0).length }));

const server = app.listen(0, "127.0.0.1", () => console.log(`127.0.0.1:${server.address().port}`));
