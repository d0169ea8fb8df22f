"""The report's one style sheet, which its content security policy allows by hash."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #59636e; --rule: #d9dee4;
  --well: #f5f7f9; --link: #0b5cc4; --good: #17753a; --bad: #c5202c; --wait: #8f5c00;
  --model: #5b74e0; --tool: #16a391; --other: #8b95a1; --whole: #dfe4ea }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #11151a; --ink: #e3e8ee; --soft: #9aa5b1; --rule: #2f3740; --well: #1a2027;
    --link: #78b4ff; --good: #57c879; --bad: #ff7d78; --wait: #e3b341; --model: #8499f5;
    --tool: #35c2ae; --other: #7d8793; --whole: #303944 } }
.good { --tone: var(--good) } .bad { --tone: var(--bad) } .wait { --tone: var(--wait) }
.idle { --tone: var(--soft) } .model { --tone: var(--model) } .tool { --tone: var(--tool) }
.other { --tone: var(--other) } .whole { --tone: var(--whole) }

* { box-sizing: border-box }
html { scroll-padding-top: 3.5rem }
body { margin: 0; background: var(--page); color: var(--ink); overflow-wrap: anywhere;
  font: 14px/1.5 system-ui, sans-serif; font-variant-numeric: tabular-nums }
main { max-width: 78rem; margin: auto; padding: 0 1.25rem 3rem }
nav { position: sticky; top: 0; z-index: 1; display: flex; gap: 1.5rem; overflow-x: auto;
  padding: .6rem max(1.25rem, 50% - 37.75rem); background: var(--page); white-space: nowrap;
  border-bottom: 1px solid var(--rule) }
a { color: var(--link); text-decoration: none } a:hover { text-decoration: underline }
h1 { font-size: 1.5rem; margin: 1rem 0 0 } h1 .badge { font-size: .9rem; vertical-align: .2em }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem } h3 { font-size: 1em; margin: 0 }
p { margin: .6rem 0 } #outcome p { margin-top: .2rem } #outcome b:not(.badge) { color: var(--ink) }
i, small, dt, th, #outcome p { color: var(--soft); font-style: normal; font-weight: 400 }
small, dt, th { font-size: 12.5px }
code, pre { font: 12.5px/1.5 ui-monospace, SFMono-Regular, Menlo, Consolas, monospace }
pre { margin: 0; padding: .4rem .6rem; max-height: 26rem; overflow: auto; white-space: pre-wrap;
  background: var(--well); border-radius: 4px }
pre small { display: inline-block; padding: 0 .4rem; border: 1px dashed var(--other) }
.badge { padding: 0 .5em; border: 1px solid; border-radius: 1em; color: var(--tone);
  font-size: 11.5px; font-weight: 600; white-space: nowrap }

section, article { margin: .75rem 0; padding: .6rem .9rem; border: 1px solid var(--rule);
  border-radius: 6px }
section, article.bad, article.wait { border-left: 4px solid var(--tone) }
section h2 { margin: 0 0 .4rem; color: var(--tone) }
section > pre { max-height: 11rem; font-size: 13.5px }
.go { display: inline-block; margin-right: .6rem; padding: .25rem .8rem; border-radius: 4px;
  background: var(--tone); color: var(--page); font-weight: 600 }
article:target { outline: 2px solid var(--link) }
article header { display: flex; flex-wrap: wrap; gap: 0 1rem; justify-content: space-between;
  align-items: baseline }
dl { display: grid; grid-template-columns: 7.5rem minmax(0, 1fr); gap: .3rem .5rem;
  align-items: baseline; margin: .4rem 0 0 }
dl:empty { display: none } dd { margin: 0 } dt { align-self: start; padding-top: .4rem }
dd > small { display: block; padding: .4rem .6rem }
dd.bad pre { color: var(--bad) }
dd.sent pre { background: none; box-shadow: inset 0 0 0 1px var(--rule) }

table { width: 100%; border-collapse: collapse }
th, td { padding: .25rem .75rem .25rem 0; text-align: left; vertical-align: top }
td { border-top: 1px solid var(--rule) }
.list :is(th, td):first-child { width: 32% }
.figures :is(th, td):nth-child(n + 3) { text-align: right; overflow-wrap: normal }

.row { display: flex; gap: .75rem; align-items: center; height: 1.65rem; white-space: nowrap }
.row:not(.head):hover { background: var(--well) }
.row > :first-child { flex: 1; min-width: 0; overflow: hidden; text-overflow: ellipsis }
.row > :first-child::before { content: ""; display: inline-block; width: 1rem; color: var(--soft) }
.row > :nth-child(2) { flex: none; width: min(42vw, 34rem) }
.row > :nth-child(n + 3) { flex: none; width: 4.2rem; text-align: right; color: var(--soft);
  font-size: 12.5px }
.row small { margin-left: .4rem } .row a { color: inherit }
.row svg { height: .75rem } path { fill: var(--tone) }
summary { cursor: pointer } summary.row > :first-child::before { content: "▸" }
[open] > summary.row > :first-child::before { content: "▾" }
summary bdi { font-weight: 600 } details > div { margin-left: 1rem }
.head { border-bottom: 1px solid var(--rule); color: var(--soft); font-size: 12.5px }
.axis { display: flex }
.axis span { flex: 1; padding-right: .3rem; border-right: 1px solid var(--rule); text-align: right }
.key { margin-right: .5rem; font-weight: 400 } .key::before { content: "■ "; color: var(--tone) }

@media (max-width: 50rem) {
  dl { grid-template-columns: minmax(0, 1fr); gap: 0 }
  .row > :nth-child(2) { width: 25vw }
  .row > :nth-child(4), .axis :not(:last-child) { display: none } }
@media print {
  nav, .go { display: none } main { padding: 0 } pre, section > pre { max-height: none }
  h2, article header { break-after: avoid } tr, .row { break-inside: avoid } }
"""
