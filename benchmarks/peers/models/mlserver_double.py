from mlserver import MLModel
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput


class Double(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        x = payload.inputs[0]
        y = ResponseOutput(name="y", shape=x.shape, datatype="FP32", data=[2 * number for number in x.data])
        return InferenceResponse(model_name=self.name, outputs=[y])
