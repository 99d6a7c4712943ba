// A tune: the student against what needed no tuning.

// The recipe sets aside two hidden rows, and a score or a reward from so few says nothing.
const FEWEST_HIDDEN_ROWS = 30;
const ANSWERS = new Map(Object.entries({ numeric: "numbers", tags: "tags", json: "JSON", calls: "function calls" }));

function tuneView(run) {
  const { result, predictions } = run;
  const isScored = result?.splits.hidden >= FEWEST_HIDDEN_ROWS;
  const episode = run.episodes.length > 0 && section("Training", null, episodeView(run.episodes[0].id, isScored));
  if (!result) return [hint("This tune has not ended."), episode];
  const splits = Object.entries(result.splits).map(([name, size]) => `${count(size)} ${name}`);
  const scores = [
    { name: "the tuned student", value: result.post, pair: result.post_ci, colour: "green" },
    ...run.rivals.map(([name, value]) => ({ name: name.replace(" with logistic regression", ""), value, colour: "grey" })),
  ];
  const fields = new Set(predictions.flatMap((row) => row.fields ?? []).filter((own) => own.expected).map((own) => own.name));
  const answers = result.labels ? counted(result.labels.length, "label") : fields.size && !["calls", "tags"].includes(result.scorer) ? `JSON, ${counted(fields.size, "field")}` : (ANSWERS.get(result.scorer) ?? "free text");
  const scored = `On ${count(result.splits.sealed)} sealed rows, with the scorer ${result.scorer}.`;
  return [
    tiles(
      ["Sealed score", `${number(result.pre)} → ${number(result.post)}`, span(result.post_ci, 2)],
      ...(fields.size && result.whole != null ? [["Wholly right", number(result.whole), span(result.whole_ci, 2)]] : []),
      ...(result.f1 != null ? [["F1", number(result.f1), `TF-IDF gets ${number(result.tfidf_f1)}`]] : []),
      ["Rows used", count(sum(Object.values(result.splits))), splits.join(", ")],
      ["Answers", answers, `${result.label}, from ${result.inputs.join(", ")}`],
      ["Outcome", badge(result.outcome ?? "unfinished"), result.student],
      spendTile(run),
    ),
    result.cause && h("p.cause", result.cause),
    section(
      "Scores",
      result.verdict,
      grid(2, card("Against what needs no tuning", scored, scoreBars(`${run.name} scores`, scores, { height: 250 })), confidenceCard(run)),
      result.notes.length > 0 && card("Notes", null, h("ul", result.notes.map((note) => h("li", note)))),
    ),
    predictions.length > 0 && errorsSections(run),
    episode,
  ];
}

function confidenceCard(run) {
  const rows = run.predictions.filter((row) => row.confidence != null).sort((a, b) => b.confidence - a.confidence);
  if (!rows.length) return null;
  let total = 0;
  const trace = {
    x: rows.map((_, at) => (at + 1) / rows.length),
    y: rows.map((row, at) => (total += row.score) / (at + 1)),
    customdata: rows.map((row) => row.confidence),
    mode: "lines",
    line: { color: css("blue"), width: 2 },
    hovertemplate: "score %{y:.3f} at confidence %{customdata:.3f} or more<extra></extra>",
  };
  const x = { ...SHARES, title: axisTitle("share of rows kept"), showgrid: false };
  const about = "The score if you keep only the answers that the student is surest of.";
  return card("Can its confidence be trusted?", about, plot(`${run.name} confidence`, [trace], { x, y: SCORES, showlegend: false }));
}
