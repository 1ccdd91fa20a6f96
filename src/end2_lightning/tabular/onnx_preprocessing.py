"""Implement `inputs=columns`: ONNX nodes that take a table's raw columns by name, and output labels as values.

The columns of one type are stacked and encoded together, so the node count does not grow with the number of columns.
"""

import itertools
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from end2_lightning.tabular.cell_parser import BOOLEAN_ALIASES
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import UNSEEN_CODE, Column, TableSchema

#: The prefix of every internal value's name, so that a column may have any name, such as `input` or `add`.
INTERNAL_NAME_PREFIX = "end2_lightning/"
ML_DOMAIN = "ai.onnx.ml"
ML_OPSET_VERSION = 2
ONNX_TYPES = {
    "number": TensorProto.FLOAT,
    "date": TensorProto.DOUBLE,
    "category": TensorProto.STRING,
    "text": TensorProto.INT64,
}


class NodeBuilder:
    """Creates nodes and constants for `graph`. A node's input is a value's name, or an array to add as a constant."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self._pending_nodes: list[onnx.NodeProto] = []
        self._name_counter = itertools.count()

    def add_node(
        self, operator: str, *inputs: ArrayLike, output: str = "", **attributes: Any
    ) -> str:
        """Add an `operator` node, and return the name of its output: `output` if it is set, or a generated name."""
        return self.add_multi_output_node(operator, inputs, [output], **attributes)[0]

    def add_multi_output_node(
        self, operator: str, inputs: Sequence[ArrayLike], outputs: list[str], **attributes: Any
    ) -> list[str]:
        """Add an `operator` node of `inputs`, and return the names of its `outputs`. An empty name is generated."""
        input_names = []
        for value in inputs:
            if isinstance(value, str):
                input_names.append(value)
            else:
                input_names.append(self._add_constant(np.asarray(value)))

        output_names = []
        for name in outputs:
            output_names.append(name if name else self._generate_name())

        node = helper.make_node(
            operator, input_names, output_names, self._generate_name(), **attributes
        )
        self._pending_nodes.append(node)
        return output_names

    def pop_nodes(self) -> list[onnx.NodeProto]:
        """Return the nodes that were added since the last call. The caller inserts them into the graph."""
        nodes = self._pending_nodes
        self._pending_nodes = []
        return nodes

    def _add_constant(self, value: np.ndarray) -> str:
        name = self._generate_name()
        if _is_string_array(value):
            value = value.astype(object)
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _generate_name(self) -> str:
        return f"{INTERNAL_NAME_PREFIX}columns/{next(self._name_counter)}"


def add_column_inputs(
    model: onnx.ModelProto,
    schema: TableSchema,
    output_labels: Mapping[str, Sequence[Any]],
    float64_columns: Collection[str] = (),
) -> dict[str, Any]:
    """Replace a model's single input with one input for each column, in place.

    Args:
        model: A model whose input is float64 codes [N, C], followed by their text tokens.
        schema: The C fitted columns.
        output_labels: For each output that is an index, the values to output instead.
        float64_columns: The numeric columns that need more precision than float32.

    Returns:
        The entries to update in the model's metadata.
    """
    graph = model.graph
    onnx.compose.add_prefix_graph(graph, INTERNAL_NAME_PREFIX, inplace=True)
    builder = NodeBuilder(graph)

    input_types = {}
    for column in schema:
        if column.name in float64_columns:
            input_types[column.name] = TensorProto.DOUBLE
        else:
            input_types[column.name] = ONNX_TYPES[column.column_type]

    codes_input = graph.input.pop()
    _add_encoding_nodes(builder, schema, input_types, output=codes_input.name)
    for column in schema:
        shape: list[str | int] = ["batch"]
        if column.vocabulary:
            shape.append(column.vocabulary.max_length)
        column_input = helper.make_tensor_value_info(column.name, input_types[column.name], shape)
        graph.input.append(column_input)
    encoding_nodes = builder.pop_nodes()

    model_nodes = list(graph.node)
    renamed_outputs = _add_output_nodes(builder, output_labels, set(schema.names))
    output_nodes = builder.pop_nodes()

    graph.ClearField("node")
    graph.node.extend([*encoding_nodes, *model_nodes, *output_nodes])
    if any(column.column_type == "category" for column in schema):
        model.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET_VERSION))
    return {"inputs": "columns", "renamed_outputs": renamed_outputs}


def _add_encoding_nodes(
    builder: NodeBuilder, schema: TableSchema, input_types: Mapping[str, int], output: str
) -> None:
    """Add the nodes that compute the codes and tokens `output` from the inputs of all columns."""
    parse_options = schema.merge_parse_options(ParseOptions(key_prefix=""))
    indices_by_group: dict[tuple[str, bool, int], list[int]] = {}
    for index, column in enumerate(schema):
        group = (column.column_type, column.is_case_sensitive, input_types[column.name])
        indices_by_group.setdefault(group, []).append(index)

    group_codes = []
    grouped_order = []
    for (_, _, input_type), indices in indices_by_group.items():
        columns = [schema.columns[index] for index in indices]
        group_codes.append(_encode_column_group(builder, columns, parse_options, input_type))
        grouped_order += indices

    tokens = []
    for column in schema:
        if column.vocabulary:
            tokens.append(builder.add_node("Cast", column.name, to=TensorProto.DOUBLE))

    grouped_codes = builder.add_node("Concat", *group_codes, axis=1)
    codes = builder.add_node("Gather", grouped_codes, np.argsort(grouped_order), axis=1)
    builder.add_node("Concat", codes, *tokens, axis=1, output=output)


def _encode_column_group(
    builder: NodeBuilder, columns: list[Column], parse_options: ParseOptions, input_type: int
) -> str:
    """Add the nodes that encode G `columns` of one type as float64 codes [N, G]. Unequal lengths raise at run time."""
    input_names = [column.name for column in columns]
    sequence = builder.add_node("SequenceConstruct", *input_names)
    values = builder.add_node("ConcatFromSequence", sequence, axis=1, new_axis=1)

    column_type = columns[0].column_type
    if column_type == "category":
        values = _encode_categories(builder, values, columns, parse_options)
    elif column_type == "text":
        values = _count_tokens(builder, values)
    elif column_type == "number":
        scalar_type = helper.tensor_dtype_to_np_dtype(input_type).type
        for missing_number in sorted(parse_options.missing_values.numbers):
            is_missing = builder.add_node("Equal", values, scalar_type(missing_number))
            values = builder.add_node("Where", is_missing, scalar_type("nan"), values)
    return builder.add_node("Cast", values, to=TensorProto.DOUBLE)


def _count_tokens(builder: NodeBuilder, tokens: str) -> str:
    """Add the nodes that count the non-padding `tokens` [N, G, L] of each text, with NaN for an empty text."""
    is_word = builder.add_node("Sign", tokens)
    counts = builder.add_node("ReduceSum", is_word, [2], keepdims=0)
    counts = builder.add_node("Cast", counts, to=TensorProto.FLOAT)
    is_empty = builder.add_node("Equal", counts, np.float32(0))
    return builder.add_node("Where", is_empty, np.float32("nan"), counts)


def _encode_categories(
    builder: NodeBuilder, cells: str, columns: list[Column], parse_options: ParseOptions
) -> str:
    """Add the nodes that convert the strings `cells` [N, G] to codes [N, G], with one lookup for all `columns`."""
    column_codes = [_list_category_codes(column, parse_options) for column in columns]
    # A key has one more word than any category, so that a longer cell matches none.
    category_words = itertools.chain(*column_codes)
    word_count = 1 + max(map(len, category_words))
    keys = _build_lookup_keys(
        builder, cells, len(columns), word_count, columns[0].is_case_sensitive
    )

    codes_by_key = {}
    for column_index, codes_by_words in enumerate(column_codes):
        for words, code in codes_by_words.items():
            padding = [""] * (word_count - len(words))
            padded_text = " ".join([*words, *padding])
            codes_by_key[f"{column_index} {padded_text} "] = code

    return builder.add_node(
        "LabelEncoder",
        keys,
        domain=ML_DOMAIN,
        default_int64=UNSEEN_CODE,
        keys_strings=list(codes_by_key),
        values_int64s=list(codes_by_key.values()),
    )


def _build_lookup_keys(
    builder: NodeBuilder, cells: str, column_count: int, word_count: int, is_case_sensitive: bool
) -> str:
    """Add the nodes that convert the strings `cells` [N, G] to keys [N, G].

    A key is the column index and `word_count` words, each followed by a space. Absent words are empty.
    """
    flat_cells = builder.add_node("Reshape", cells, [-1])
    # A sentinel cell with `word_count` words fixes the width of the split. `Slice` removes it again.
    sentinel = " ".join("x" * word_count)
    flat_cells = builder.add_node("Concat", flat_cells, [sentinel], axis=0)
    if not is_case_sensitive:
        # The C locale exists on every system. It lowercases only A to Z.
        flat_cells = builder.add_node(
            "StringNormalizer",
            flat_cells,
            case_change_action="LOWER",
            is_case_sensitive=1,
            locale="C",
        )

    words, _ = builder.add_multi_output_node(
        "StringSplit", [flat_cells], ["", ""], maxsplit=word_count - 1
    )
    words = builder.add_node("Slice", words, [0], [-1])
    words = builder.add_node("StringConcat", words, [" "])
    words = builder.add_node("Reshape", words, [-1, column_count, word_count])
    word_slices = builder.add_multi_output_node(
        "Split", [words], [""] * word_count, axis=2, num_outputs=word_count
    )

    keys: ArrayLike = [[f"{index} "] for index in range(column_count)]
    for word_slice in word_slices:
        keys = builder.add_node("StringConcat", keys, word_slice)
    return builder.add_node("Squeeze", keys, [2])


def _list_category_codes(column: Column, parse_options: ParseOptions) -> dict[tuple[str, ...], int]:
    """Return the code that `predict` assigns to each text that the graph recognizes, keyed by the text's words."""
    texts_by_words = {}
    for text in sorted(_list_category_variants(column, parse_options)):
        texts_by_words[_split_like_graph(text, column.is_case_sensitive)] = text

    encoder = RowEncoder([column], parse_options, column.name)
    rows = [[text] for text in texts_by_words.values()]
    codes = encoder.encode_rows(rows)[:, 0].astype(int)
    return dict(zip(texts_by_words, codes.tolist(), strict=True))


def _list_category_variants(column: Column, parse_options: ParseOptions) -> set[str]:
    """Return the categories, aliases and missing-value tokens of `column`, with their common variants."""
    missing_values = parse_options.missing_values
    texts = {
        *column.category_codes,
        *column.category_aliases,
        *BOOLEAN_ALIASES,
        *missing_values.tokens,
    }
    integer_texts = [text for text in texts if text.removeprefix("-").isdecimal()]
    texts.update(f"{text}.0" for text in integer_texts)

    # The graph can neither lowercase non-ASCII letters nor compose accents, so those variants are listed.
    if column.is_case_sensitive:
        caseless_texts = list(missing_values.declared)
    else:
        caseless_texts = [text for text in texts if not text.isascii()]
    for text in caseless_texts:
        texts.update([text.lower(), text.upper(), text.title(), text.capitalize()])
    return texts | {unicodedata.normalize("NFD", text) for text in texts}


def _split_like_graph(text: str, is_case_sensitive: bool) -> tuple[str, ...]:
    """Return the words of `text` as `_build_lookup_keys` computes them."""
    if not is_case_sensitive:
        text = text.encode().lower().decode()  # lowercases only A to Z
    return tuple(word for word in text.split(" ") if word)


def _add_output_nodes(
    builder: NodeBuilder, output_labels: Mapping[str, Sequence[Any]], input_names: set[str]
) -> dict[str, str]:
    """Restore the outputs' public names, and convert indices to `output_labels`.

    Returns:
        The new name of each output whose name is among `input_names`.
    """
    renamed_outputs = {}
    for output in builder.graph.output:
        name = output.name.removeprefix(INTERNAL_NAME_PREFIX)
        public_name = name
        while public_name in input_names:
            public_name += "_output"
            renamed_outputs[name] = public_name

        if output_labels.get(name):
            labels = np.asarray(output_labels[name])
            if labels.dtype == object:
                labels = labels.astype(str)
            builder.add_node("Gather", labels, output.name, output=public_name)
            dtype = np.dtype(object) if _is_string_array(labels) else labels.dtype
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
        else:
            builder.add_node("Identity", output.name, output=public_name)
        output.name = public_name
    return renamed_outputs


def _is_string_array(values: np.ndarray) -> bool:
    return values.dtype.kind == "U"
