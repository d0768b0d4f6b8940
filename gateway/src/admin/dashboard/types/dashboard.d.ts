// The dashboard's own types. Only the type checker sees this file.

type Figure = number | null;
type Child = Node | string | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | EventListener>;
type Query = Record<string, string | number | null | undefined>;
type Fact = [label: string, value: Child, note?: Child];
type Column<Row> = [title: string, cell: (row: Row) => Child, style?: string];
type Page = (query: URLSearchParams) => Child;
type Operation = keyof Replies;

interface PageEntry {
  group: string;
  name: string;
  title: string;
  draw: Page;
  isOffered: () => boolean;
  /** Drops what the page keeps of the caller. */
  forget?: () => void;
}

/** The latest answer to a call, and the failure of any try since. */
interface Resource<Data> {
  data: Data | null;
  error: import("../lib/api.js").ApiError | null;
  loadedAt: string | null;
}

/** Parameters that move with the clock, and so are worked out anew for each call. */
interface MovingParameters {
  /** The same for as long as the user has chosen the same. */
  key: string;
  parameters: () => Query;
}

interface Period extends MovingParameters {
  /** A key of `RECENT` or `CALENDAR`, or `custom`. */
  choice: string;
  zone: string;
  /** Its start and its end in milliseconds. Null is open. */
  range: () => Figure[];
  problem: string | null;
}

interface Field<Value> {
  element: HTMLElement;
  /** It throws a `FieldError` for what cannot be used. */
  read: () => Value;
}
