// Where a tuned student errs: by label or by field, and the sealed rows behind each count.

const MOST_LABELS = 20;
const givenOf = (row) => row.answer ?? "(no answer)";
const isError = (row) => row.score < 1;
const largestFirst = (groups) => [...groups].sort(([, a], [, b]) => b.length - a.length);

// A link to the sealed rows of an `expected` label, a `given` answer or a `field` that differs.
function rowsLink(run, filter, text, title) {
  const onclick = () => {
    choose({ tables: { ...chosen.tables, [`rows ${run.name}`]: { page: 0 } } });
    setTimeout(scrollToSection, 0, "rows");
  };
  return h("a", { href: address({ run: run.name, ...filter }), title, onclick }, text);
}

function errorsSections(run) {
  const cards = run.result.labels ? [confusionCard(run), labelsCard(run)] : run.predictions[0].fields && fieldsCard(run);
  return [cards && section("Errors", `Choose a ${run.result.labels ? "label or a cell" : "field"} to list its rows.`, cards), rowsSection(run)];
}

function confusionCard(run) {
  const pairOf = (row) => JSON.stringify([row.expected, givenOf(row)]);
  const [cells, errors] = [groupBy(run.predictions, pairOf), run.predictions.filter(isError)];
  const pairs = largestFirst(groupBy(errors, pairOf)).map(([, rows]) => rows);
  if (!pairs.length) return card("Confusion", null, hint("The student made no error on the sealed rows."));
  const distinct = (items) => [...new Set(items)];
  // Few labels make a square. Of many, the rows and the columns are those of the worst pairs.
  const square = run.result.labels.length <= MOST_LABELS ? run.result.labels : [];
  const down = distinct([...square, ...pairs.map(([row]) => row.expected)]).slice(0, MOST_LABELS);
  const drawn = pairs.flat().filter((row) => down.includes(row.expected));
  const across = distinct([...square, ...drawn.map(givenOf)]);
  const [worst] = pairs;
  const cell = (expected, given) => {
    const rows = cells.get(JSON.stringify([expected, given]));
    if (!rows) return h("td");
    const [colour, share] = rows.some(isError) ? ["red", (rows.length / worst.length) ** 2] : ["green", 0.15];
    const link = rowsLink(run, { expected, given }, rows.length, `${expected} taken for ${given}`);
    return h(rows.includes(worst[0]) ? "td.worst" : "td", { style: `background: ${faded(colour, 0.1 + 0.5 * Math.min(1, share))}` }, link);
  };
  const head = h("tr", h("th"), across.map((given) => h("th", rowsLink(run, { given }, given, given))));
  const body = down.map((expected) => h("tr", h("th", rowsLink(run, { expected }, expected, expected)), across.map((given) => cell(expected, given))));
  const [expected, given] = [worst[0].expected, givenOf(worst[0])];
  const about = [
    "A row is the right label, and a column the answer. The worst pair is ",
    rowsLink(run, { expected, given }, `${expected} taken for ${given}`),
    `, in ${counted(worst.length, "row")}.`,
    drawn.length < errors.length && ` These ${down.length} labels have ${count(drawn.length)} of the ${count(errors.length)} errors; the table below has all.`,
  ];
  return card("Confusion", about, h(".scrolls", h("table.confusion", h("thead", head), h("tbody", body))));
}

function labelsCard(run) {
  const labels = [...groupBy(run.predictions, (row) => row.expected)].map(([name, rows]) => {
    const errors = rows.filter(isError);
    return { name, rows, errors, answers: largestFirst(groupBy(errors, givenOf)) };
  });
  const answers = (own) =>
    own.answers.map(([given, rows]) => h("code", rowsLink(run, { expected: own.name, given }, `${given} ×${rows.length}`)));
  const columns = [
    { title: "label", value: (own) => own.name, show: (own) => rowsLink(run, { expected: own.name }, own.name), kind: ".wraps" },
    numeric("errors", (own) => own.errors.length, count),
    numeric("rows", (own) => own.rows.length, count),
    { title: "taken for", value: (own) => own.answers.map(([given]) => given).join(" "), show: answers, kind: ".chips" },
  ];
  labels.sort((a, b) => b.errors.length - a.errors.length);
  return card("By label", null, table(`labels ${run.name}`, labels, columns, { size: 10, stacks: true }));
}

function fieldsCard(run) {
  const fields = [...groupBy(run.predictions.flatMap((row) => row.fields), (field) => field.name)]
    .map(([name, all]) => ({ name, all, errors: all.filter((field) => field.differs) }))
    .sort((a, b) => b.errors.length - a.errors.length);
  const errors = (title, test) => numeric(title, (own) => own.errors.filter(test).length, count);
  const columns = [
    { title: "field", value: (own) => own.name, show: (own) => rowsLink(run, { field: own.name }, own.name), kind: ".wraps" },
    errors("errors", () => true),
    numeric("rows", (own) => own.all.length, count),
    errors("wrong", (field) => field.expected && field.given),
    errors("missing", (field) => !field.given),
    errors("extra", (field) => !field.expected),
  ];
  const broken = run.predictions.filter((row) => !row.is_object).length;
  const about = broken > 0 && `In ${counted(broken, "row")} the answer is not a JSON object, so every field is missing.`;
  const title = { calls: "By function and argument", tags: "By tag" }[run.result.scorer] ?? "By field";
  return card(title, about, table(`fields ${run.name}`, fields, columns, { size: 10, stacks: true }));
}

function fieldLines(row, side) {
  const line = (field) => h(field.differs ? "mark" : "div", h("b", `${field.name}: `), field[side] ?? h("i", "absent"));
  return h(".fields", row.fields.map(line));
}

function rowsSection(run) {
  const { expected, given, field } = place();
  const filters = [
    expected != null && [`expected ${expected}`, (row) => row.expected === expected],
    given != null && [`given ${given}`, (row) => givenOf(row) === given],
    field != null && [`${field} differs`, (row) => row.fields?.some((own) => own.name === field && own.differs)],
  ].filter(Boolean);
  const rows = run.predictions
    .filter((row) => (filters.length ? filters.every(([, test]) => test(row)) : run.is_rewarded || chosen.everyRow || isError(row)))
    .sort((a, b) => a.score - b.score || b.confidence - a.confidence);
  const columns = [
    { title: "row", value: (row) => row.place },
    { title: "input", value: (row) => row.prompt, kind: ".wraps.prose" },
    { title: run.is_rewarded ? "columns" : "expected", value: (row) => row.expected, show: (row) => (row.fields ? fieldLines(row, "expected") : row.expected), kind: ".wraps" },
    { title: "given", value: givenOf, show: (row) => (row.is_object ? fieldLines(row, "given") : givenOf(row)), kind: ".wraps" },
    numeric("score", (row) => row.score),
    run.predictions.some((row) => row.confidence != null) && numeric("confidence", (row) => row.confidence),
  ];
  const controls = filters.length
    ? [h("b", `Rows with ${filters.map(([text]) => text).join(", ")}`), rowsLink(run, {}, "Show every error")]
    : checkbox("Right answers too", !!chosen.everyRow, (everyRow) => choose({ everyRow }));
  const options = { controls, searchFor: "Search rows, or COLUMN=VALUE", stacks: true, scope: address({ expected, given, field }) };
  return section("Rows", "The sealed rows, with the surest errors first.", h(".card", table(`rows ${run.name}`, rows, columns, options)));
}
