"""The page's style sheet, for a laptop, a phone and paper."""

# The colours are triples, so that a cell of a matrix can take any shade of them.
STYLE = """
:root { --first: 37 99 184; --second: 214 96 31; --third: 13 138 128; --fourth: 143 91 191;
  --grey: 160 168 180;
  --ink: #1b2430; --quiet: #566170; --rule: #dfe3e9; --paper: #f5f7fa; color-scheme: only light }
* { box-sizing: border-box; print-color-adjust: exact; -webkit-print-color-adjust: exact }
body { font: 15px/1.5 Inter, system-ui, -apple-system, "Segoe UI", Roboto, sans-serif;
  color: var(--ink); background: #fff; max-width: 1080px; margin: 0 auto; padding: 40px 32px;
  -webkit-text-size-adjust: 100% }
h1, h2, h3, p, figure { margin: 0 }
h1 { font-size: 30px; line-height: 1.2; letter-spacing: -.02em; margin: 4px 0 18px }
h2 { font-size: 21px; letter-spacing: -.01em; margin-top: 44px; padding-bottom: 6px;
  border-bottom: 1px solid var(--rule) }
h3, b, strong, summary { font-size: inherit; font-weight: 600 }
small { display: block; font-size: 12px; line-height: 1.35; font-weight: 400; color: var(--quiet) }
code { font: 13px ui-monospace, Menlo, Consolas, monospace }
.flag { white-space: nowrap }
code.line { display: block }
.long { display: inline-block; vertical-align: bottom; max-width: min(100%, 26em);
  overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
table .long { max-width: min(15vw, 14em) }
table.words .long { max-width: min(26vw, 18em) }
header > p:first-child, figcaption p, .lead p, details > p, footer { color: var(--quiet);
  font-size: 13px }
section > p { margin-top: 14px }
footer { margin-top: 44px; padding-top: 12px; border-top: 1px solid var(--rule) }
footer p + p { margin-top: 6px }

.better { --mood: #17753f } .unclear { --mood: #8f5d00 } .worse { --mood: #b3261e }
.better > b, .unclear > b, .worse > b, .answer strong { color: var(--mood) }
.answer { font-size: 17px; line-height: 1.55; padding: 16px 20px; background: var(--paper);
  border-left: 4px solid var(--mood); border-radius: 0 8px 8px 0 }
.answer bdi { font-weight: 600 }
.warning { margin-top: 12px; padding: 10px 14px; font-size: 14px; background: #fff6e0;
  border-radius: 8px }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 12px;
  margin-top: 16px }
.cards > div { min-width: 0; padding: 12px 14px; font-size: 13px; border: 1px solid var(--rule);
  border-radius: 8px }
.cards .value { font-size: 28px; line-height: 1.3; font-weight: 600; letter-spacing: -.02em }
.cards span { display: inline-block; color: var(--quiet) }
.cards > :only-child { display: flex; flex-wrap: wrap; align-items: baseline; gap: 0 20px }
.cards small { margin-top: 6px }

.pairs, .triples { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr));
  gap: 28px 44px; margin-top: 18px }
.triples { grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 22px 32px; margin-top: 14px }
.pairs > figure { display: grid; grid-template: subgrid / minmax(0, 1fr); grid-row: span 2;
  row-gap: 10px }
.wide, .pairs > :only-child { grid-column: 1 / -1 }
.triples h3 { font-size: 14px }
.lead { margin-top: 28px }
details { margin-top: 14px; padding-top: 12px; border-top: 1px solid var(--rule) }
summary { cursor: pointer }

table { width: 100%; border-collapse: collapse; font-size: 14px;
  font-variant-numeric: tabular-nums }
th, td { padding: 5px 0 5px 12px; text-align: right; font-weight: 400;
  border-bottom: 1px solid var(--rule) }
tr > :first-child { padding-left: 0; text-align: left }
thead th { font-size: 12px; line-height: 1.3; font-weight: 600; color: var(--quiet);
  vertical-align: bottom }
.words th, .words td { text-align: left; vertical-align: top }
.words thead th { vertical-align: bottom }
.params tr > :first-child { width: 62% }
.totalled tbody tr:last-child > * { color: var(--quiet); border-bottom: 0 }
.matrix tr > * { border: 0; text-align: center }
.matrix tbody td { padding: 30px 4px; width: 34%; border: 2px solid #fff; font-size: 17px;
  font-weight: 600 }
.matrix thead tr > * { padding: 2px 0 }
.matrix tr > :first-child { text-align: left; padding-right: 8px }
.matrix:has(td:nth-child(4)):not(.dense) tbody td { width: 22%; padding-block: 16px;
  font-size: 15px }
.matrix small { color: inherit }
.dense tbody td { padding: 5px 0; width: 6.5%; font-size: 12px; font-weight: 400;
  border-width: 1px }
.dense tbody th { padding-block: 0; font-size: 13px; line-height: 1.2 }
.bars tr > * { border: 0; padding-block: 3px }
.bars th { width: 44%; line-height: 1.25 }
.wide .bars th { width: 20% }
.bars td:last-child { width: 1%; white-space: nowrap }
.bars svg { display: block; width: 100%; min-width: 50px; height: 16px }
.bars line { stroke: var(--ink) }
.triples table { font-size: 13px; margin-top: 4px }
.triples .bars tr > * { padding-block: 2px }
.triples .bars svg { height: 12px }
.triples .long { max-width: 9em }

.first { --colour: rgb(var(--first)) } .second { --colour: rgb(var(--second)) }
.third { --colour: rgb(var(--third)) } .fourth { --colour: rgb(var(--fourth)) }
.guide { --colour: #7c8796 } .faint { --colour: #c3cad4 }
rect, circle, polygon { fill: var(--colour) }
polygon { opacity: .13 }
polyline { fill: none; stroke: var(--colour); stroke-width: 2; stroke-linejoin: round;
  vector-effect: non-scaling-stroke }
polyline.guide { stroke-width: 1.5; stroke-dasharray: 5 4 }
.plot { font-size: 12px; color: var(--quiet) }
.plot > div { margin: 12px 14px 24px }
.plot svg { display: block; width: 100%; overflow: visible }
.plot > div > svg { height: 200px }
.triples .plot > div > svg { height: 125px }
.triples .plot { font-size: 13px }
.plot line { stroke: var(--rule) }
.plot .tick { stroke: var(--quiet); stroke-width: 3; stroke-linecap: round }
.plot text { fill: var(--quiet); font-size: 12px }
.axis { text-align: center; font-size: 12px }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px }
.legend > span { max-width: 100% }
.legend > :first-child { margin-right: auto }
.legend i { display: inline-block; width: 16px; margin-right: 5px; vertical-align: middle;
  border-top: 2px solid var(--colour) }
.legend i.guide { border-top-style: dashed }

@media screen and (max-width: 860px) {
  .pairs { grid-template-columns: minmax(0, 1fr) }
  .triples { grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)) }
  table .long { max-width: 24vw }
}
@media screen and (max-width: 520px) {
  body { padding: 22px 16px }
  h1 { font-size: 23px }
  h2 { font-size: 19px; margin-top: 34px }
  .answer { font-size: 15px; padding: 12px 14px }
  .cards { gap: 8px }
  .cards .value { font-size: 23px }
  table { font-size: 13px }
  th, td { padding-left: 7px }
  thead th { font-size: 11px }
  code { font-size: 12px }
  figure > div:has(> table) { overflow-x: auto }
}
@page { margin: 15mm }
@media print {
  body { max-width: none; padding: 0; zoom: .76 }
  table .long { max-width: 10em }
  h2, .lead, summary, figcaption { break-after: avoid }
  figure, tr, .cards, .lead, footer { break-inside: avoid }
  details:not([open]) { display: none }
}
"""
