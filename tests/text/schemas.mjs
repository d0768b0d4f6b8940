// Prints schemas as Zod 3 and Zod 4 write them, for `schemas.py`. Its argument is a folder that has
// `node_modules`.
import { createRequire } from "node:module";
import process from "node:process";

const require = createRequire(`${process.argv[2]}/`);
const { zodToJsonSchema } = require("openai/_vendor/zod-to-json-schema/index");
const zod3 = require("zod/v3");
const zod4 = require("zod/v4");

/** Each case is a type, a value of it, and a value that is not. */
function cases(z) {
  const tree = z.object({ name: z.string(), children: z.array(z.lazy(() => tree)) });
  const cat = z.object({ kind: z.literal("cat"), lives: z.number().int() });
  const dog = z.object({ kind: z.literal("dog"), name: z.string() });
  const uuid = "123e4567-e89b-42d3-a456-426614174000";
  return {
    integer: [z.number().int(), -12, 1.5],
    positive: [z.number().int().positive(), 12, 0],
    fraction: [z.number().min(0).max(1), 0.25, 1.5],
    nullable: [z.string().nullable(), null, 1],
    default: [z.enum(["a", "b"]).default("a").describe("A letter"), "b", "c"],
    email: [z.string().email(), "ann@example.com", "ann..b@example.com"],
    url: [z.string().url(), "https://example.com/a?b=1", "no url"],
    uuid: [z.string().uuid(), uuid, "123"],
    datetime: [z.string().datetime(), "2026-01-02T03:04:05Z", "2026-01-02"],
    date: [z.string().date(), "2026-01-02", "2026-13-02"],
    duration: [z.string().duration(), "P1DT2H", "P"],
    base64: [z.string().base64(), "YQ==", 1],
    prefix: [z.string().startsWith("a-"), "a-b", "b"],
    pattern: [z.string().regex(/^(?!-)[a-z-]+\d\/$/), "a-1/", "-a1/"],
    tuple: [z.tuple([z.string(), z.boolean()]), ["a", true], ["a", "b"]],
    record: [z.record(z.string(), z.number()), { a: 1 }, { a: "b" }],
    keyed: [z.record(z.enum(["a", "b"]), z.number()), { a: 1, b: 2 }, { c: 1 }],
    union: [z.discriminatedUnion("kind", [cat, dog]), { kind: "dog", name: "Rex" }, { kind: "cat" }],
    tree: [tree, { name: "a", children: [{ name: "b", children: [] }] }, { name: "a" }],
    any: [z.array(z.any()), [1, { a: null }], 1],
  };
}

const written = {};
for (const [library, z, write] of [
  ["zod 3", zod3, (type) => zodToJsonSchema(type)],
  ["zod 4", zod4, (type) => zod4.toJSONSchema(type)],
  ["zod 4 for draft 7", zod4, (type) => zod4.toJSONSchema(type, { target: "draft-7" })],
]) {
  for (const [name, [type, valid, invalid]] of Object.entries(cases(z))) {
    written[`${library}: ${name}`] = { schema: write(z.object({ value: type })), valid, invalid };
  }
}
process.stdout.write(JSON.stringify(written));
