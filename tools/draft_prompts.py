"""Chat requests of four kinds, for measuring speculative decoding.

The drafter's weights were fitted to replies to other prompts. Do not tune on these.
"""

import inspect
import pkgutil
from typing import Any

Request = dict[str, Any]

PROSE = [
    "Why is the sea salty?",
    "Write a short story about a baker who finds a key in a sack of flour.",
    "How does a vaccine teach the immune system?",
    "Draft an email to my landlord about a dripping ceiling.",
    "What were the main consequences of the printing press?",
    "I have a weekend in Lisbon. What should I see?",
    "Explain inflation to a twelve-year-old.",
    "Argue that cities should have fewer cars.",
    "My sourdough comes out flat. What am I doing wrong?",
    "Describe a thunderstorm as a cat would see it.",
    "What is the difference between a comet and an asteroid?",
    "Write a toast for my sister's graduation.",
    "How do I get ready for a first marathon?",
    "Summarize the plot of Macbeth.",
    "What did the Stoics believe about anger?",
    "Why do some languages have grammatical gender?",
    "Write a review of an imaginary noodle restaurant.",
    "How does a heat pump warm a house in winter?",
    "My friend has stopped answering my messages. What should I do?",
    "Tell me how jazz began.",
]

CODE = [
    "Write a Python class for an LRU cache.",
    "Write a JavaScript function that groups an array of objects by a key.",
    "Write a C function that reverses the words of a string in place.",
    "Write a Rust function that parses a hex colour into three bytes.",
    "Write a Go HTTP handler that counts its visitors.",
    "Write a Python function for Dijkstra's shortest paths.",
    "Write SQL to create tables for a library's books, members and loans.",
    "Write a Bash script that archives log files older than a week.",
    "Write a Java class for a circular queue.",
    "Write a React component for a countdown timer.",
    "Write a Python decorator that retries a function with exponential backoff.",
    "Write a C++ class for a two-dimensional vector with operators.",
    "Write a TypeScript event emitter.",
    "Write a Python script that finds duplicate files in a folder.",
    "Write pytest tests for a function that converts Roman numerals.",
    "Write an HTML page with a contact form and some CSS.",
    "Write a Python function that solves a sudoku by backtracking.",
    "Write a Ruby class for a shopping basket with discounts.",
    "Write a PyTorch training loop for a small classifier.",
    "Write a C# method that merges overlapping intervals.",
]

# A request, and the fields of its answer.
RECORDS = [
    ("Invent a planet for a game.", "name:string radius_km:number has_atmosphere:boolean moons:strings dominant_gas:string"),
    ("Extract the booking: two adults, Hotel Miramar, 3 to 7 May, breakfast included.", "hotel:string adults:integer check_in:string check_out:string breakfast_included:boolean"),
    ("Describe the element iron.", "name:string symbol:string atomic_number:integer melting_point_celsius:number common_uses:strings"),
    ("Classify this ticket: since Monday the app crashes when I upload a photo.", "category:string priority:string needs_engineer:boolean summary:string"),
    ("Give the facts of the film Casablanca.", "title:string release_year:integer director:string main_actors:strings runtime_minutes:integer"),
    ("Parse the address: 14 Harbour Road, Flat 2, Leith, EH6 6QW, Scotland.", "street:string house_number:integer unit:string town:string postal_code:string country:string"),
    ("Make up a used car listing.", "make:string model:string year:integer mileage_km:integer price_euros:number features:strings"),
]

# A request, and the fields of each item of its answer.
LISTS = [
    ("List four large lakes.", "name:string continent:string area_km2:integer"),
    ("Plan three exercises for the legs.", "exercise:string sets:integer repetitions:integer needs_equipment:boolean"),
    ("Extract the items: 3 pens at 1.20, 2 notebooks at 4.50 and a stapler at 7.", "product:string quantity:integer unit_price:number"),
    ("Name four composers.", "full_name:string birth_year:integer nationality:string"),
    ("Make three flash cards for German nouns.", "german:string english:string article:string"),
]

# A request, a tool, and its parameters.
CALLS = [
    ("Set the bedroom to 19 degrees until 7 am.", "set_thermostat", "room:string temperature:number until:string"),
    ("Find trains from Turin to Milan on 12 June for two.", "search_trains", "origin:string destination:string date:string passengers:integer"),
    ("Open a bug in acme/shop: the basket forgets items.", "create_issue", "repository:string title:string labels:strings"),
    ("Send 40 euros to Marta for the concert.", "transfer_money", "recipient:string amount:number currency:string reference:string"),
    ("Look for TODO in the src folder, ignoring case.", "grep_files", "pattern:string directory:string ignore_case:boolean"),
    ("Translate 'good morning' from English to Polish.", "translate_text", "text:string source_language:string target_language:string"),
    ("Order two large margheritas to 5 Mill Lane.", "order_pizza", "kind:string size:string quantity:integer address:string"),
    ("Shrink photo.png to 640 by 480.", "resize_image", "path:string width:integer height:integer keep_aspect_ratio:boolean"),
]

# A function of Python's standard library, and a change to it.
EDITS = [
    ("ast:get_docstring", "Rename `node` to `tree`"),
    ("calendar:monthrange", "Add type hints"),
    ("colorsys:rgb_to_hsv", "Rename `maxc` to `brightest`"),
    ("filecmp:cmpfiles", "Remove the docstring"),
    ("fnmatch:filter", "Rename `pat` to `pattern`"),
    ("difflib:_format_range_unified", "Rename `beginning` to `first`"),
    ("getopt:long_has_args", "Use f-strings"),
    ("glob:escape", "Add type hints"),
    ("heapq:_siftdown", "Rename `heap` to `queue`"),
    ("html:escape", "Make `quote` default to False"),
    ("linecache:getlines", "Print a warning when memory runs out"),
    ("pkgutil:read_code", "Remove the comments"),
    ("quopri:unhex", "Raise ValueError in place of the assertion"),
    ("shlex:quote", "Rename `s` to `word`"),
    ("shutil:copyfileobj", "Return the number of bytes copied"),
    ("statistics:median", "Return None for empty data"),
    ("string:capwords", "Rename the function to `title_case`"),
    ("textwrap:indent", "Rename `prefix` to `margin`"),
    ("urllib.parse:urldefrag", "Add a comment to each branch"),
    ("uuid:uuid5", "Use SHA-256"),
]


def chat(text: str, **fields: Any) -> Request:
    return {"messages": [{"role": "user", "content": text}], **fields}


def object_schema(fields: str) -> dict[str, Any]:
    strings = {"type": "array", "items": {"type": "string"}}
    pairs = (field.split(":") for field in fields.split())
    properties = {name: strings if kind == "strings" else {"type": kind} for name, kind in pairs}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def json_request(text: str, schema: dict[str, Any]) -> Request:
    return chat(f"{text} Answer in JSON.", response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})


def tool_request(text: str, name: str, fields: str) -> Request:
    function = {"name": name, "description": name.replace("_", " "), "parameters": object_schema(fields)}
    return chat(text, tools=[{"type": "function", "function": function}], tool_choice="required")


def edit_request(function: str, change: str) -> Request:
    source = inspect.getsource(pkgutil.resolve_name(function))
    return chat(f"```python\n{source}```\n\n{change}, and show the whole function.")


def requests() -> dict[str, list[Request]]:
    records = [json_request(text, object_schema(fields)) for text, fields in RECORDS]
    lists = [json_request(text, {"type": "array", "items": object_schema(fields)}) for text, fields in LISTS]
    return {
        "Prose": [chat(text) for text in PROSE],
        "Code": [chat(text) for text in CODE],
        "JSON": [*records, *lists, *(tool_request(*call) for call in CALLS)],
        "Edit": [edit_request(*edit) for edit in EDITS],
    }
