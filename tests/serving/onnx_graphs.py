"""Build and run small ONNX graphs without an export."""

import onnx
import onnxruntime


def parse_model(graph_text, **initializers):
    """Parse `graph_text` in ONNX's text syntax, add the arrays `initializers`, and give each node a name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph_text}')
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    return model


def run_model(content_or_path, feed):
    """Run a model on `feed` with plain onnxruntime, and return its outputs by name."""
    session = onnxruntime.InferenceSession(content_or_path)
    output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, feed), strict=True))
