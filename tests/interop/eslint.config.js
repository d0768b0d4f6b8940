import js from "@eslint/js";
import globals from "globals";

const DASHBOARD = ["**/admin/dashboard/**/*.js"];
const MARKUP_SINKS = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe"];

export default [
  js.configs.recommended,
  {
    rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" },
  },
  {
    ignores: DASHBOARD,
    languageOptions: { globals: globals.nodeBuiltin },
  },
  {
    files: DASHBOARD,
    languageOptions: { globals: globals.browser },
    rules: {
      "no-restricted-properties": [
        "error",
        ...MARKUP_SINKS.map((property) => ({ property, message: "A name must stay text." })),
      ],
    },
  },
];
